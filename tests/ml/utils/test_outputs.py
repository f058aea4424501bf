import numpy as np
import pandas
import pytest

from qcflow.ml.utils.outputs import encode_csv_rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_values_keep_five_significant_digits(dtype):
    """XGBoost's SHAP values are float32."""
    frame = pandas.DataFrame({"feature": list("abc"), "shap": np.array([1.2345e-8, 0.1, np.nan], dtype)})
    assert encode_csv_rows(frame) == b"a,1.2345e-08\nb,0.1\nc,\n"
