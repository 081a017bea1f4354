"""UCI Adult (Becker and Kohavi, 1996; CC BY 4.0) as tables with a header."""

from pathlib import Path

import pandas as pd

COLUMNS = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country label"
)
PUBLIC_ROWS = 1000


def write_tables(source: Path, folder: Path) -> dict[str, str]:
    """The settings `dataset` and `public_data`, written to `folder` from adult.data and adult.test.

    The first rows of adult.data stand for public data, and no run trains on them.
    """

    def read(name: str) -> pd.DataFrame:
        rows = pd.read_csv(source / name, names=COLUMNS.split(), skipinitialspace=True, comment="|")
        return rows.assign(label=rows["label"].str.rstrip("."))

    train, private, public = read("adult.data"), folder / "private", folder / "public.csv"
    private.mkdir(parents=True, exist_ok=True)
    train[:PUBLIC_ROWS].to_csv(public, index=False)
    train[PUBLIC_ROWS:].to_csv(private / "train.csv", index=False)
    read("adult.test").to_csv(private / "test.csv", index=False)
    return {"dataset": str(private), "public_data": str(public)}
