METHODS: tuple = ()
