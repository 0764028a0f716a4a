import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
import skdim
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gendim import GeneralizationMonitor, LossConstants
from lightning_gendim.options import Options
from tests.helpers import ROOT, Wrapped, analyzed, fit, mlp, names, validated
from tests.networks import Apply


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "'cross_entropy', 'binary_cross_entropy'"),
        ({"dimension": "pca"}, "'mle', 'mom', 'tle', 'twonn'"),
        ({"dimension": skdim.id.MLE}, "instance"),
        ({"transport": "emd"}, "'sinkhorn', 'exact'"),
        ({"lipschitz": True}, "'spectral'"),
        ({"reduce": {"a": "max"}}, "'flatten'"),
        ({"layers": [1]}, "quoted"),
        ({"layers": [nn.ReLU()]}, "module classes"),
        ({"delta": 1}, "between 0 and 1"),
        ({"rate_epsilon": float("nan")}, "finite"),
        ({"neighbors": 1}, ">= 2"),
        ({"splits": 1.5}, "integer"),
        ({"every_n_validations": 0}, ">= 1"),
        ({"loss_clip": 0}, "> 0"),
        ({"prefix": "a/b"}, "letters"),
        ({"train_data": "train"}, "'trainer'"),
        ({"train_data": iter([])}, "read again"),
        ({"reference_data": "trainer"}, "loader"),
        ({"max_samples": 1_000_000}, r"7,450\.6 GiB.*16_384"),
    ],
)
def test_a_bad_option_fails_at_once_with_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        GeneralizationMonitor(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["nett.1"]}, r"nearest names are 'net\.1'"),
        ({"layers": ["3"]}, r"nearest names are 'net\.3'"),
        ({"layers": [nn.GELU]}, "no GELU.*'ReLU'"),
        ({"output": "head"}, "`output`: no module"),
        ({"output": "net.*"}, "one module"),
        ({"reduce": {"net.9": "mean"}}, "`reduce`: no module"),
    ],
)
def test_a_bad_name_fails_before_training(options, message):
    started = LambdaCallback(on_train_start=lambda *_: pytest.fail("training started"))
    with pytest.raises(ValueError, match=message):
        fit(started, GeneralizationMonitor(**options))


def test_too_many_layers_are_refused_with_their_size():
    net = nn.Sequential(*(nn.Identity() for _ in range(2000)), mlp())
    with pytest.raises(ValueError, match=r"2,002 layers.*62\.6 GiB"):
        fit(GeneralizationMonitor(["net.*"]), module=Wrapped(net))
    with pytest.raises(ValueError, match="8 GiB"):
        analyzed(net[-40:], layers=["*"], max_samples=16_384)
    assert analyzed(max_samples=16_384).n_kept == 200


def test_names_globs_and_classes():
    net = nn.Sequential(mlp(8, 8, 8), Apply(lambda x, f: f(x), mlp()))
    assert names(analyzed(net, layers=["0.*"])) == ["0.0", "0.1", "0.2", "output"]
    assert names(analyzed(net, layers=["**.3", "0", "output"])) == ["0", "1.parts.0.3", "output"]
    assert names(analyzed(net, layers=nn.ReLU)) == ["0.1", "1.parts.0.1", "1.parts.0.3", "output"]
    assert names(analyzed(net, layers=[])) == ["output"]
    with pytest.raises(ValueError, match=r"Write '1\.parts\.\*'"):
        analyzed(net, layers=["1.parts"])


def test_layers_built_in_configure_model_are_found():
    class Late(Wrapped):
        def configure_model(self):
            self.net = mlp()

    assert names(validated(Late(nn.Identity()), layers=["net.3"])) == ["net.3", "output"]


def test_numpy_numbers_become_plain():
    report = analyzed(
        delta=np.float64(0.1), max_samples=np.int64(50), loss=LossConstants(np.float64(1), 1)
    )
    assert type(report.delta) is type(report.loss_constants.prediction_gradient) is float


def test_the_signature_and_the_docs_list_every_option():
    defaults = {
        k: p.default for k, p in inspect.signature(GeneralizationMonitor).parameters.items()
    }
    assert defaults == vars(Options())
    page = (ROOT / "docs/reference/options.md").read_text(encoding="utf-8")
    assert "::: lightning_gendim.GeneralizationMonitor\n" in page
    options = inspect.getdoc(GeneralizationMonitor).partition("\nRaises:")[0]
    assert sorted(re.findall(r"^    (\w+): ", options, re.MULTILINE)) == sorted(defaults)
    with pytest.raises(TypeError, match=r"max_sample.*valid"):
        analyzed(max_sample=5)


def test_a_report_needs_no_torch():
    code = "import sys; from lightning_gendim import Report; assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_slow_imports_are_lazy():
    code = """
import sys
import lightning
before = set(sys.modules)
from lightning_gendim import GeneralizationMonitor, analyze, functional, metrics
new = {name.split(".")[0] for name in set(sys.modules) - before}
slow = {"skdim", "matplotlib", "geomloss", "ot", "scipy", "pandas", "pytorch_lightning"}
assert not new & slow, new
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
