"""From a CSV file with categories and missing values to a saved model, its AUC and a plot.

churn.csv is synthetic: its customers were drawn from a logistic model.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import deeplayer as dl

NUMBERS = ["months", "monthly_fee", "support_calls"]
CATEGORIES = {
    "plan": ["basic", "standard", "premium"],
    "region": ["north", "south", "east", "west"],
    "autopay": ["no", "yes"],
    "churned": ["no", "yes"],
}
TARGET = "churned"


def read_customers(path: Path) -> pd.DataFrame:
    """The columns are declared, so that a mistyped cell is an error and not a new category."""
    table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
    table = table.rename(columns=lambda name: name.strip().casefold()).dropna(how="all")
    if absent := [name for name in [*NUMBERS, *CATEGORIES] if name not in table]:
        raise ValueError(f"the first line must name the columns, and it lacks {absent}")
    customers = {}
    for name in [*NUMBERS, *CATEGORIES]:
        text = table[name].str.strip().str.casefold().replace("", None)
        if name in NUMBERS:
            values, expected = pd.to_numeric(text, errors="coerce"), "a number such as 12.5"
            is_valid = np.isfinite(values)
        else:
            is_valid, expected = text.isin(CATEGORIES[name]), f"one of {CATEGORIES[name]}"
            values = text.where(is_valid).astype(pd.CategoricalDtype(CATEGORIES[name]))
        is_valid |= text.isna() & (name != TARGET)
        if not is_valid.all():
            row = is_valid.idxmin()
            raise ValueError(f"{name} in row {row + 1} is {text[row]!r}; it must be {expected}")
        customers[name] = values
    return pd.DataFrame(customers)


def encode_features(table: pd.DataFrame, medians: dict[str, float]) -> pd.DataFrame:
    """A missing number becomes the median, and a missing category is 0 in each of its columns."""
    return pd.get_dummies(table.drop(columns=TARGET).fillna(medians))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--output-directory", type=Path, default=Path("build"))
    options = parser.parse_args()
    try:
        table = read_customers(options.data)
        rest, test = train_test_split(table, test_size=0.2, stratify=table[TARGET], random_state=0)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{options.data}: {error}")
    train, validation = train_test_split(rest, test_size=0.2, stratify=rest[TARGET], random_state=0)
    medians = train[NUMBERS].median().to_dict()
    (x, y), validation_data, test_data = (
        (encode_features(part, medians), part[TARGET] == "yes")
        for part in (train, validation, test)
    )

    dl.seed(0)
    model = dl.Standardize.from_data(x) >> dl.Dense(x.shape[1], 16) >> dl.ReLU() >> dl.Dense(16, 2)
    metrics = {"auc": roc_auc_score}
    history = dl.fit(
        model,
        x,
        y,
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=3e-3),
        epochs=100,
        batch_size=32,
        validation=validation_data,
        metrics=metrics,
        callbacks=[dl.EarlyStopping(10, monitor="validation_auc", mode="max")],
    )

    result = dl.evaluate(model, *test_data, loss=dl.CrossEntropy, metrics=metrics)
    print(f"Test AUC: {result.metrics['auc']:.3f} on {len(test)} customers")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    dl.save(options.output_directory / "churn.safetensors", model, metadata={"medians": medians})
    history.plot().savefig(options.output_directory / "churn.png")
    print(f"Saved churn.safetensors and churn.png in {options.output_directory}")


if __name__ == "__main__":
    main()
