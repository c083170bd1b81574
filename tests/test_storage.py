import collections
import io
import json
import os
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpyro.distributions import Gamma

import bregmi as bm
from bregmi.core.atomic import atomic_write
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.storage import archive
from bregmi.storage.kinds import name_of

KEY = jax.random.key(0)
ATOMS = bm.Discrete([0.25, 0.75], [[1, 2, 3], [3, 1, 1]], [1, 0], num_classes=3)
COUNTER = bm.PoissonChannel([[2, 1, 1], [1, 2, 1]], 0.1)
CAMERA = bm.CameraChannel([[2, 1, 1], [1, 2, 1]], 0.1, read_noise=[1, 2], gain=2, full_well=90)
SKEWED = bm.LogNormalMixture([1], [[0, 1, 2]], [0.5])
LOW_RANK = bm.GaussianMixture([1], [[0, 1, 2]], bm.LowRank(np.ones((1, 3, 1)), 0.5))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.bregmi"


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(a, jax.Array) and jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert a == b
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def rewrite(path, name, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as file:
        members = {each: file.read(each) for each in file.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w", compression) as file:
        for each, data in members.items():
            file.writestr(each, data)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "obj",
    [
        ATOMS,
        COUNTER,
        CAMERA,
        SKEWED.map([[1, 0, 2]]),
        bm.GaussianMixture([0.5, 0.5], [[0, 1], [1, 0]], [np.eye(2), np.ones((2, 2))]),
        bm.GaussianChannel([[1j, 0, 2]], [[0.5]], 1.0, input_noise=LOW_RANK),
        bm.Experiment(COUNTER, ATOMS, capacity=3).update([1, 0, 1], 4),
        bm.Experiment(bm.GaussianChannel([[1, 0, 0]], 1, 0, LOW_RANK), ATOMS).update([1, 0, 1], 4),
        [bm.constraints.box(0, np.inf), bm.constraints.energy(2), bm.constraints.photon_budget()],
        {"key": KEY, "old": jax.random.PRNGKey(1), "names": np.array(["é", "b"], object)},
        jax.tree.map(lambda x: jnp.stack([x, x]), (ATOMS, COUNTER, LOW_RANK, CAMERA)),
    ],
    ids=lambda obj: type(obj).__name__,
)
def test_round_trip(path, obj):
    bm.save(path, obj)
    assert_same(bm.load(path), obj)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text()
NUMBERS = arrays.from_dtype(np.dtype(float)).map(np.float64) | arrays.arrays(
    arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.complex_number_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
TREES = st.recursive(
    PLAIN | NUMBERS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TREES)
def test_any_nesting_comes_back_with_its_types(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "file"
    bm.save(path, tree)
    assert_same(bm.load(path), tree)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_a_loaded_design_resumes_to_the_unbroken_result(path, optimizer):
    options = {"steps": 9, "num_samples": 32, "optimizer": optimizer}
    bm.save(path, bm.design(KEY, COUNTER, ATOMS, pause_at=4, **options))
    paused = bm.load(path)
    assert paused.status == "paused"
    resumed = bm.design(KEY, COUNTER, ATOMS, resume=paused, **options)
    assert_same(resumed, bm.design(KEY, COUNTER, ATOMS, **options))
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), resumed)
    bm.save(path, batch, overwrite=True)
    assert_same(bm.load(path), batch)


def test_a_loaded_posterior_still_samples(path):
    belief = bm.posterior(KEY, COUNTER, ATOMS, [[7, 8], [9, 5]])
    bm.save(path, belief)
    assert_same(bm.load(path), belief)
    np.testing.assert_array_equal(bm.load(path).sample(KEY, 9), belief.sample(KEY, 9))


@pytest.mark.slow
def test_a_camera_is_saved_inside_results(path):
    experiment = bm.Experiment(CAMERA, ATOMS, capacity=3).update(CAMERA.phi, [9.5, 14.1])
    experiment = experiment.update([1, 0, 0], 2.2, read_noise=0.5)
    belief = experiment.posterior(KEY)
    results = experiment, belief, bm.design(KEY, CAMERA, ATOMS, steps=1, num_samples=32)
    bm.save(path, results)
    assert_same(loaded := bm.load(path), results)
    np.testing.assert_array_equal(loaded[0].posterior(KEY).mean, belief.mean)


def test_a_class_of_ones_own_must_be_defined_and_cannot_take_over_a_name(path):
    class Own(bm.PoissonChannel):
        saved_as = "PoissonChannel"

    bm.save(path, [Own([[1]]), COUNTER])
    assert list(map(type, bm.load(path))) == [Own, bm.PoissonChannel]
    rewrite(path, "bregmi.json", lambda old: old.replace(b"user:Poisson", b"user:Lost"))
    with pytest.raises(ValueError, match="'LostChannel'; import its module"):
        bm.load(path)


def test_every_public_class_is_saved_or_knowingly_refused():
    public = {v for v in vars(bm).values() if isinstance(v, type) and issubclass(v, Pytree)}
    unsaved = {cls.__name__ for cls in public if name_of(cls) is None}
    assert unsaved <= {"Channel", "Prior", "Mixture"}


def test_float64_is_kept_whole_or_refused(path):
    with jax.enable_x64(True):
        channel = bm.PoissonChannel([[0.1]])
        bm.save(path, channel)
        assert_same(bm.load(path), channel)
    with pytest.raises(ValueError, match=r"would round to float32.*jax_enable_x64"):
        bm.load(path)
    assert bm.load(path, allow_rounding=True).phi[0, 0] == np.float32(0.1)
    for large in (1e300, 2**40):
        with jax.enable_x64(True):
            bm.save(path, jnp.array([large]), overwrite=True)
        with pytest.raises(ValueError, match="too large"):
            bm.load(path, allow_rounding=True)


def test_nothing_is_overwritten_unasked(path):
    bm.save(path, 1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bm.save(path, 2)
    assert bm.load(path) == 1
    other = path.with_name("other")
    with pytest.raises(FileExistsError), atomic_write(other):
        other.write_text("written meanwhile")
    assert other.read_text() == "written meanwhile"


def test_overwriting_keeps_links_and_permissions(path):
    bm.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    bm.save(link, 2, overwrite=True)
    assert (bm.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)


def test_a_failed_write_leaves_the_old_file_alone(path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    bm.save(path, 1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        bm.save(path, ATOMS, overwrite=True)
    assert bm.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        ({"a": [len]}, r"obj\['a'\]\[0\] is of type builtin_function"),
        (collections.namedtuple("Pair", "a b")(1, 2), "Pair"),
        (np.ma.array([1, 2], mask=[0, 1]), "MaskedArray"),
        (jnp.ones(2, jnp.bfloat16), "bfloat16"),
        (unchecked_replace(COUNTER, phi=-COUNTER.phi), "negative"),
        (CYCLE, "nested"),
        (bm.PoissonChannel(jnp.square), "obj.phi is a function.*no code"),
        (bm.LikelihoodChannel([[1]], lambda means: Gamma(means)), "obj.likelihood is a function"),
        (SKEWED.map(jnp.sqrt), "obj.mapping is a function"),
        (type("Own", (bm.PoissonChannel,), {})([[1]]), "type Own.*sets saved_as"),
    ],
    ids=range(10),
)
def test_what_would_not_open_whole_is_not_saved(path, obj, message):
    with pytest.raises(ValueError, match=message):
        bm.save(path, obj)
    assert not list(path.parent.iterdir())


def test_a_numpyro_mixture_is_refused(path):
    prior = bm.Mixture([1], [Gamma(jnp.ones(2)).to_event(1)])
    with pytest.raises(ValueError, match="type Mixture, which files cannot hold"):
        bm.save(path, prior)


def test_mistaken_calls(path):
    with pytest.raises(ValueError, match="path comes first"):
        bm.save(ATOMS, path)
    with pytest.raises(ValueError, match="traced"):
        jax.eval_shape(lambda x: bm.save(path, x), 1.0)
    with pytest.raises(ValueError, match="folder"):
        bm.load(path.parent)
    with pytest.raises(FileNotFoundError):
        bm.load(path)


def test_truncation_anywhere_is_refused(path):
    bm.save(path, COUNTER)
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            bm.load(path)


def test_a_changed_byte_is_refused_or_harmless(path):
    bm.save(path, COUNTER)
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x55]) + whole[index + 1 :])
        try:
            loaded = bm.load(path)
        except ValueError as error:
            assert str(error).startswith("cannot load")
        else:
            assert_same(loaded, COUNTER)


def test_foreign_files_are_refused(path):
    bundle = io.BytesIO()
    np.savez(bundle, phi=np.eye(2))
    for data in (b"a,b\n1,2\n", pickle.dumps(list(range(50))), npy(np.eye(2)), bundle.getvalue()):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"not a file written by bregmi\.save"):
            bm.load(path)


def header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bregmi.json", lambda _: json.dumps({"version": 2}), "version is 2.*upgrade"),
        ("bregmi.json", lambda old: old.replace(b"Poisson", b"Binomial"), "unknown.*upgrade"),
        ("bregmi.json", lambda old: old.replace(b"dark_current", b"gain"), "gain"),
        ("bregmi.json", lambda old: old.replace(b'"jax", 1', b'"jax", 7'), "malformed"),
        ("bregmi.json", lambda _: "[" * 10**5, "damaged"),
        ("0.npy", lambda _: header((10**6, 10**6)), "past the limit"),
        ("0.npy", lambda _: header((10**4, 10**4)), "does not hold"),
        ("0.npy", lambda _: npy(np.array([len], object)), "not numbers"),
        ("0.npy", lambda _: npy(-np.ones((2, 3))), "phi.*negative"),
        ("0.npy", lambda _: npy(np.full((2, 3), np.nan)), "phi.*finite"),
        ("1.npy", lambda _: npy(np.ones(5)), "dark_current must have shape"),
    ],
)
def test_edited_files_are_refused(path, name, change, message):
    bm.save(path, COUNTER)
    rewrite(path, name, change)
    with pytest.raises(ValueError, match=message):
        bm.load(path)


def test_loaded_results_are_checked(path):
    bm.save(path, bm.Estimate(*jnp.ones(4)))
    rewrite(path, "1.npy", lambda _: npy(np.float32(-1)))
    with pytest.raises(ValueError, match="stderr must not be negative"):
        bm.load(path)


def test_oversized_and_compressed_files_are_refused(path, monkeypatch):
    bm.save(path, np.zeros(10**5))
    with monkeypatch.context() as patch:
        patch.setattr(archive, "MAX_FILE_BYTES", 10**5)
        with pytest.raises(ValueError, match="past the limit"):
            bm.load(path)
        with pytest.raises(ValueError, match="past the limit"):
            bm.save(path, np.zeros(10**5), overwrite=True)
    rewrite(path, "0.npy", bytes, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed"):
        bm.load(path)


def test_combined_constraints_come_back(path):
    own = bm.constraints
    for parts in ([], [own.orthonormal()], [own.energy(2), own.box(0, 0.9), own.photon_budget()]):
        bm.save(path, combined := own.combine(parts), overwrite=True)
        assert_same(bm.load(path), combined)
    np.testing.assert_array_equal(bm.load(path)(COUNTER.phi), combined(COUNTER.phi))
    with pytest.raises(ValueError, match=r"obj.constraints\[1\] .* hold no code"):
        bm.save(path, own.combine([own.unit_rows(), jnp.abs]), overwrite=True)
