import re
import runpy

import pandas as pd
import pytest

import deeplayer as dl
from tests.examples.test_image_examples import EXAMPLES, run

TEXT = (EXAMPLES / "churn.csv").read_text(encoding="utf-8")


@pytest.mark.slow
def test_it_saves_a_model_and_a_plot(tmp_path):
    process = run("churn.py", tmp_path)
    assert process.returncode == 0, process.stderr
    assert float(re.search(r"Test AUC: ([\d.]+)", process.stdout)[1]) > 0.75
    assert "monthly_fee" in dl.read_metadata(tmp_path / "build" / "churn.safetensors")["medians"]
    assert (tmp_path / "build" / "churn.png").read_bytes().startswith(b"\x89PNG")


def test_a_spreadsheet_s_file_gives_the_same_table_or_names_the_cell(tmp_path):
    read_customers, path = runpy.run_path(EXAMPLES / "churn.py")["read_customers"], tmp_path / "csv"
    path.write_text(TEXT.upper().replace(",", ";") + ";;;;;;\n", encoding="utf-8-sig")
    pd.testing.assert_frame_equal(read_customers(path), read_customers(EXAMPLES / "churn.csv"))
    path.write_text(TEXT.replace(",", ";").replace(".", ","), encoding="utf-8")
    with pytest.raises(ValueError, match=r"monthly_fee in row 1 is '\d+,\d+'"):
        read_customers(path)
