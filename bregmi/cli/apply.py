"""`bregmi apply`."""

import argparse
import sys

import numpy as np

from bregmi.cli.output import all_or_none, as_csv, check_outputs, feature_header
from bregmi.cli.tables import Table, note, read_table
from bregmi.sklearn.projection import InformationProjection


def run(options: argparse.Namespace) -> None:
    outputs = [options.output] if options.output else []
    check_outputs(outputs, (options.design, options.data), options.overwrite)
    sensor = InformationProjection.load(options.design)
    if features := list(getattr(sensor, "feature_names_in_", ())):
        del sensor.feature_names_in_  # the reader matches columns by name instead
    table = read_table(options.data, options, options.label, () if options.measured else features)
    for name in set(options.drop) & set(table.names or ()):
        raise ValueError(f"--drop {name} names a feature that the design needs")
    Y = _measurements(sensor, table, features, options)
    if table.labels is not None:
        accuracy = (sensor.predict_measured(Y).astype(str) == table.labels).mean()
        note(f"accuracy {accuracy:.1%} on {len(Y)} rows")
    if options.reconstruct or sensor.classes_ is None:
        header = feature_header(features, sensor.n_features_in_)
        text = as_csv(header, sensor.inverse_transform(Y).tolist())
    else:
        probs = sensor.predict_proba_measured(Y)
        classes = sensor.classes_[probs.argmax(1)].tolist()
        rows = zip(classes, probs.max(1).round(4).tolist(), strict=True)
        text = as_csv(["class", "probability"], rows)
    if options.output:
        with all_or_none(outputs, options.overwrite) as [draft]:
            draft.write_bytes(text.encode())
    else:
        sys.stdout.write(text)


def _measurements(
    sensor: InformationProjection, table: Table, features: list[str], options: argparse.Namespace
) -> np.ndarray:
    (m, n), found = sensor.components_.shape, table.X.shape[1]
    matches = bool(features) and table.names == features
    if not options.measured and not matches:
        if table.names and features and (found == n != m or set(table.names) & set(features)):
            missing = next(name for name in features if name not in table.names)
            raise ValueError(f"{options.data} has no column {missing!r}, which the design needs")
        if found == n == m:
            raise ValueError(
                f"{options.data} could hold full rows or measurements, as both have {m} columns; "
                "pass --measured, or give full rows the header that the design was made with"
            )
    if found == n and not options.measured:
        return sensor.transform(table.X)
    if found != m:
        wanted = f"{m} measurements" + ("" if options.measured else f" or {n} features")
        raise ValueError(
            f"{options.data} has {found} columns of numbers, not the design's {wanted}"
        )
    if sensor.channel_.has_poisson_noise:
        sensor.channel_.as_measurements(table.X)  # recorded counts must be whole
    return table.X
