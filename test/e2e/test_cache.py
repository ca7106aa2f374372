"""The disk cache: what hits, what must not, and what a fault costs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import small_conv
import torch
from layers import Call, assert_matches, channels_last
from torch import nn

import padc
from padc import cache
from padc.driver.build import Build
from padc.frontends.torch import TorchSource
from padc.frontends.torch import identity as torch_identity
from padc.iree import backend
from padc.options import Options
from padc.support import fingerprint
from padc.tools import compile as padc_compile

KEYS = [f"{number:064x}" for number in range(3)]


@pytest.fixture
def compiles(own_cache, monkeypatch):
    """Grows by one each time that IREE compiles a model."""
    calls, real = [], backend.compile
    monkeypatch.setattr(backend, "compile", lambda *given: calls.append(1) or real(*given))
    return calls


def layer(**options):
    torch.manual_seed(0)
    return nn.Conv2d(4, 8, 3, **{"padding": 1} | options).eval()


def identity(module, inputs=None, **options):
    return Build(module, inputs or [torch.zeros(1, 4, 6, 6)], Options(**options)).identity()


def test_a_torch_model_hits_without_being_imported(compiles, monkeypatch):
    module, inputs = layer(), [torch.randn(1, 4, 6, 6)]
    padc.compile(module, inputs)
    with monkeypatch.context() as patch:
        patch.delattr(TorchSource, "to_program")
        assert_matches(padc.compile(layer(), inputs)(*inputs), module, inputs)
    assert len(compiles) == 1
    module.weight.data[3, 2, 1, 0] += 1  # which torch's version counter does not see
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)
    assert len(compiles) == 2


def test_whatever_changes_the_code_changes_the_key(monkeypatch):
    x, table = torch.zeros(1, 4, 6, 6), torch.zeros(6)
    reads_table = Call(lambda x: x + table)
    keys = [
        identity(layer()),
        identity(layer(padding_mode="reflect")),
        identity(layer(bias=False)),
        identity(layer(), [torch.zeros(1, 4, 6, 7)]),
        identity(layer(), [channels_last(x)]),
        identity(layer().double(), [x.double()]),
        identity(layer(), cpu="haswell"),
        identity(layer(), target="snitch"),
        identity(layer(), target="cuda"),
        identity(Call(lambda x: x * 0.1)),
        identity(Call(lambda x: x * 0.1000000000000001)),
        identity(Call(lambda x: [x * 0.1])),
        identity(Call(lambda x: {"a": x * 0.1})),
        identity(Call(lambda x: {"b": x * 0.1})),
        identity(Call(lambda x: x * torch.tensor(2.0))),
        identity(Call(lambda x: x * torch.tensor(3.0))),
        identity(reads_table),
    ]
    assert identity(layer()) == keys[0]
    table[5] = 1
    keys.append(identity(reads_table))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    keys.append(identity(layer(), target="cuda"))
    assert len(set(map(tuple, keys))) == len(keys)


def test_the_key_covers_state_and_the_names_of_arguments():
    class Total(nn.Module):
        def __init__(self, first):
            super().__init__()
            self.total = torch.full([6], first)

        def forward(self, x, **named):
            self.total = self.total + x
            return self.total * sum(named.values())

    def key(first, **kwargs):
        return tuple(Build(Total(first), [torch.ones(6)], Options(), kwargs).identity())

    x = torch.ones(6)
    assert key(0.0, a=x) == key(0.0, a=x + 1)
    assert len({key(0.0, a=x), key(1.0, a=x), key(0.0, b=x), key(0.0, a=x, b=False)}) == 4


def test_a_miss_exports_once(compiles, monkeypatch):
    exports, real = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: exports.append(1) or real(*a, **k))
    padc.compile(layer(), torch.randn(1, 4, 6, 6))
    assert (len(exports), len(compiles)) == (1, 1)


def test_the_name_of_a_custom_op_is_no_key():
    with torch.library._scoped_library("padc_test", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * 2, "CompositeImplicitAutograd")
        custom, plain = (TorchSource(Call(f)) for f in (torch.ops.padc_test.scale, torch.relu))
        assert torch_identity.identity(custom, [torch.zeros(3)]) is None
        assert torch_identity.identity(plain, [torch.zeros(3)])


def test_the_key_follows_the_source_of_padc(tmp_path, monkeypatch):
    names = {name for name, _ in fingerprint.sources()}
    assert {"padc/targets/cuda/tiling.py", "padc.passes/support/edit.py"} <= names
    source = tmp_path / "pass.py"
    monkeypatch.setattr(fingerprint, "sources", lambda: [("pass.py", source)])
    digests = []
    for text in ("old", "new"):
        time.sleep(0.02)  # A file's times are coarser than the clock.
        source.write_text(text)
        assert fingerprint.compiler() is None  # This process may hold either text.
        monkeypatch.setattr(fingerprint, "IMPORTED_AT", time.time())
        digests.append(fingerprint.compiler())
    assert None not in digests and digests[0] != digests[1]


def test_a_damaged_entry_costs_a_compile(compiles, own_cache, tmp_path):
    path = small_conv.write(tmp_path)
    padc.compile(path)
    (entry,) = own_cache.glob("models/*")
    contents = bytearray(entry.read_bytes())
    contents[len(contents) // 2] ^= 1
    entry.write_bytes(contents)
    for _ in range(2):
        small_conv.assert_right(padc.compile(path))
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b.replace(b"1", b"0", 1)]
)
def test_an_entry_that_is_cut_short_or_of_another_format_is_a_miss(damage, own_cache):
    cache.store(cache.MODELS, KEYS[0], b"code")
    assert cache.load(cache.MODELS, KEYS[0]) == b"code"
    (entry,) = cache.entries(cache.MODELS)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(cache.MODELS, KEYS[0]) is None


def test_a_cache_that_cannot_be_written_is_no_error(own_cache, tmp_path):
    own_cache.write_text("a file")
    small_conv.assert_right(padc.compile(small_conv.write(tmp_path)))


def test_a_reader_never_sees_half_of_what_other_processes_write(own_cache):
    script = (
        "import sys; from padc import cache\n"
        f"while True: cache.store(cache.MODELS, {KEYS[0]!r}, sys.argv[1].encode() * 2**20)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, letter]) for letter in "ab"]
    seen, deadline = set(), time.time() + 60
    try:
        while len(seen) < 2 and time.time() < deadline:
            if contents := cache.load(cache.MODELS, KEYS[0]):
                seen.add(contents)
            assert contents or not seen
            time.sleep(0.002)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert seen == {b"a" * 2**20, b"b" * 2**20}
    assert cache.load(cache.MODELS, KEYS[0]) in seen


def test_what_was_used_longest_ago_goes_first(own_cache):
    for age, key in enumerate(KEYS):
        cache.store(cache.MODELS, key, bytes(1000))
        os.utime(own_cache / "models" / f"{key}.padc", (age, age))
    cache.load(cache.MODELS, KEYS[0])
    cache.trim(2500)
    assert [bool(cache.load(cache.MODELS, key)) for key in KEYS] == [True, False, True]


def test_the_size_is_bounded(own_cache, tmp_path, monkeypatch):
    cache.store(cache.MODELS, KEYS[0], bytes(2**20))
    monkeypatch.setenv("PADC_CACHE_MB", "1")
    padc.compile(small_conv.write(tmp_path))
    (entry,) = cache.entries(cache.MODELS)
    assert entry.stem != KEYS[0]
    monkeypatch.setenv("PADC_CACHE_MB", "much")
    with pytest.raises(padc.Error, match="PADC_CACHE_MB must be a number of megabytes"):
        padc.compile(small_conv.write(tmp_path))


def test_clearing_removes_only_what_is_padcs(own_cache, capsys):
    cache.store(cache.MODELS, KEYS[0], b"code")
    cache.store(f"{cache.TUNINGS}/cpu", KEYS[1], b"tiling")
    (own_cache / "models" / f"{KEYS[2]}.padc.0a1b2c3d.partial").touch()
    (own_cache / "models" / "mine.onnx").touch()
    assert padc_compile.main(["--clear-cache"]) == 0
    assert "removed 3 file(s)" in capsys.readouterr().err
    assert [path.name for path in own_cache.rglob("*.*")] == ["mine.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_where_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() is None
    monkeypatch.setenv("PADC_CACHE", "elsewhere")
    assert cache.folder() == Path("elsewhere")
    monkeypatch.delenv("PADC_CACHE")
    assert cache.folder() == tmp_path / "padc"
