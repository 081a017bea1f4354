import jax
import pytest

from fedfusion_jax import InputError
from fedfusion_jax.settings.plugins import blaming_plugins, load_plugin


@pytest.mark.parametrize("name", ["imported", "own"])
def test_a_function_that_calls_numpy_is_told_to_use_jax(name, tmp_path):
    (tmp_path / "m.py").write_text(
        "from numpy import fabs as imported\nown = lambda x: imported(x)"
    )
    function = load_plugin(f"{tmp_path / 'm.py'}:{name}")
    with pytest.raises(InputError, match=r"m\.py.*Use jax\.numpy"), blaming_plugins():
        jax.eval_shape(lambda x: function(x), 1.0)
