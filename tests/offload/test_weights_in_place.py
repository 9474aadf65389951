"""Weights are read from their checkpoint, which is never copied, changed or taken on trust."""

import copy
import errno
import gc
import os
import pickle
import shutil
import subprocess
import threading
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, Deep, all_away, batch, on_host
from tests.support import DEVICE, MIB, assert_same
from transformer_engine.pytorch.offload.params import origin

DEPTH = 6


class Loaded:
    """A model that is mapped from ``path``, and an untouched one on the device."""

    def __init__(self, folder, name="weights.safetensors", trains_all=False):
        model, self.path = Deep(depth=DEPTH), folder / name
        model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(trains_all or "norm" in key)
        self.plain, self.model = copy.deepcopy(model).to(DEVICE), model
        if name.endswith(".pt"):
            torch.save(model.state_dict(), self.path)
            saved = torch.load(self.path, mmap=True)
        else:
            safetensors.torch.save_file(model.state_dict(), self.path)
            saved = safetensors.torch.load_file(self.path)
        model.load_state_dict(saved, assign=True)
        self.contents = self.path.read_bytes()

    def check_steps(self):
        results = []
        for model in (self.plain, self.model):
            torch.manual_seed(1)
            trained = [each for each in model.parameters() if each.requires_grad]
            optimizer, losses = torch.optim.SGD(trained, lr=0.1), []
            for microbatch in range(4):
                losses.append(model(batch()))
                losses[-1].backward()
                if microbatch % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append(on_host([losses, trained]))
        assert_same(*results)

    def write_in_place(self):
        """Has another process do it, of which this one hears nothing."""
        where = f"bs={WEIGHT}", "count=1", f"seek={len(self.contents) // 2 // WEIGHT}"
        subprocess.run(
            ["dd", "if=/dev/zero", f"of={self.path}", "conv=notrunc", *where], check=True
        )

    def cut_short(self):
        subprocess.run(["truncate", "--size=1000", self.path], check=True)


@pytest.fixture
def written(monkeypatch):
    """The sizes of all that goes to a spill file."""
    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *call: sizes.append(len(call[1])) or pwrite(*call))
    return sizes


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt", "with a space.pt"])
def test_frozen_weights_are_never_written(name, tmp_path, written):
    loaded = Loaded(tmp_path, name)
    with all_away(loaded.model, host_budget=0) as handle:
        loaded.check_steps()
        report = handle.report().to_dict()
        assert written == [] and report["disk_bytes"] == report["disk_written_bytes"] == 0
        assert report["disk_read_bytes"] >= 2 * 2 * (2 * DEPTH - 2) * WEIGHT  # in two passes
        assert report["streamed_weight_bytes"] == (2 * DEPTH + 2) * WEIGHT
    assert_same(on_host(loaded.model.state_dict()), on_host(loaded.plain.state_dict()))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Offloading is on")
def test_so_it_is_with_offload_weights(tmp_path, written):
    loaded = Loaded(tmp_path)
    te.enable_offload(loaded.model, device=DEVICE, offload_weights=True, host_budget=MIB)
    loaded.check_steps()
    assert written == []


def test_a_weight_that_was_changed_after_loading_keeps_the_change(tmp_path):
    loaded = Loaded(tmp_path)
    loaded.model.weight().detach().numpy()[100, 7] = 3  # which counts no version
    loaded.plain.weight().data[100, 7] = 3
    with all_away(loaded.model, host_budget=0):
        loaded.check_steps()


WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data[5].zero_(),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 3),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_is_written_later_gets_a_place_of_its_own(write, tmp_path, written):
    loaded = Loaded(tmp_path)
    with all_away(loaded.model, host_budget=0):
        loaded.check_steps()
        for model in (loaded.model, loaded.plain):
            WRITES[write](model.weight())
        loaded.check_steps()
        assert sum(written) == WEIGHT and loaded.path.read_bytes() == loaded.contents


@pytest.mark.parametrize("write", ["in place", "through data"])
def test_a_write_that_is_seen_is_kept_though_the_checksum_misses_it(write, tmp_path, monkeypatch):
    monkeypatch.setattr(origin.Origin, "has_the_values_of", lambda *_: True)
    loaded = Loaded(tmp_path)
    with all_away(loaded.model, host_budget=0):
        for model in (loaded.model, loaded.plain):
            WRITES[write](model.weight())
        loaded.check_steps()


def test_trained_weights_leave_their_file_as_it_was(tmp_path):
    loaded = Loaded(tmp_path, trains_all=True)
    with pytest.warns(UserWarning, match="TB a day"), all_away(loaded.model, host_budget=0):
        loaded.check_steps()
    assert loaded.path.read_bytes() == loaded.contents


def replace(path):
    path.with_suffix(".new").write_bytes(bytes(path.stat().st_size))
    path.with_suffix(".new").replace(path)


HARMLESS = {
    "replaced": replace,
    "deleted": Path.unlink,
    "moved": lambda path: path.rename(path.with_suffix(".old")),
    "made private": lambda path: path.chmod(0o400),
    "linked": lambda path: os.link(path, path.with_suffix(".link")),
}


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("change", HARMLESS)
def test_the_old_weights_outlast_their_name(change, is_early, tmp_path):
    loaded = Loaded(tmp_path)
    if is_early:
        HARMLESS[change](loaded.path)
    with all_away(loaded.model, host_budget=0):
        loaded.check_steps()
        if not is_early:
            HARMLESS[change](loaded.path)
        loaded.check_steps()


@pytest.mark.parametrize("change", ["written", "written with its time set back", "cut short"])
def test_a_file_that_another_process_changes_gives_an_error_and_no_other_weights(change, tmp_path):
    loaded = Loaded(tmp_path)
    for parameter in loaded.model.parameters():
        if parameter.requires_grad:  # which the CPU would go on reading from the mapping
            parameter.data = parameter.data.clone()
    with pytest.raises(OSError, match="overwritten"), all_away(loaded.model, host_budget=0):
        loaded.check_steps()
        before = loaded.path.stat()
        loaded.cut_short() if change == "cut short" else loaded.write_in_place()
        if "time" in change:
            os.utime(loaded.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        for _ in range(2):
            with pytest.raises(OSError, match=f"checkpoint {loaded.path}.*overwritten"):
                loaded.model(batch())


@pytest.mark.cuda
def test_weights_that_are_in_ram_do_not_need_their_file(tmp_path):
    loaded = Loaded(tmp_path)
    with all_away(loaded.model):
        loaded.check_steps()
        loaded.write_in_place()
        loaded.check_steps()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_model_may_be_saved_over_its_own_checkpoint(name, tmp_path):
    loaded, is_torchs = Loaded(tmp_path, name), name.endswith(".pt")
    with all_away(loaded.model, host_budget=0):
        loaded.check_steps()
        save = torch.save if is_torchs else safetensors.torch.save_file
        save(loaded.model.state_dict(), loaded.path)
        saved = (torch.load if is_torchs else safetensors.torch.load_file)(loaded.path)
        assert_same(dict(on_host(saved)), dict(sorted(on_host(loaded.plain.state_dict()).items())))
        loaded.check_steps()


def save_to_an_open_file(model, path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)


def pickle_to(model, path):
    with path.open("wb") as file:
        pickle.dump(model.state_dict(), file)


def copy_over(model, path):
    path.with_suffix(".other").write_bytes(b"something else")
    shutil.copy(path.with_suffix(".other"), path)


def through_a_link(model, path):
    path.with_suffix(".link").symlink_to(path)
    path.with_suffix(".link").write_text("")


def on_a_thread(model, path):
    thread = threading.Thread(target=path.write_bytes, args=[b""])
    thread.start()
    thread.join()


def through_a_mapping(model, path):
    numpy.memmap(path, mode="r+")[:] = 0


def from_a_directory(model, path):
    directory = os.open(path.parent, os.O_RDONLY)
    os.close(os.open(path.name, os.O_WRONLY | os.O_TRUNC, dir_fd=directory))
    os.close(directory)


OVERWRITES = {
    "an open file": save_to_an_open_file,
    "the old format": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "something else saved": lambda model, path: torch.save(torch.ones(3), path),
    "pickle": pickle_to,
    "a copy": copy_over,
    "a link": through_a_link,
    "a thread": on_a_thread,
    "a mapping": through_a_mapping,
    "a descriptor": lambda model, path: os.close(os.open(bytes(path), os.O_WRONLY | os.O_TRUNC)),
    "a directory": from_a_directory,
    "truncate": lambda model, path: os.truncate(path, 1000),
}


@pytest.mark.cuda
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_no_write_by_this_process_loses_a_weight(overwrite, has_run, tmp_path):
    loaded = Loaded(tmp_path, "weights.pt")
    with all_away(loaded.model, host_budget=0):
        if has_run:
            loaded.check_steps()
        OVERWRITES[overwrite](loaded.model, loaded.path)
        if overwrite in ("an open file", "the old format"):
            assert_same(on_host(torch.load(loaded.path)), on_host(loaded.plain.state_dict()))
        loaded.check_steps()
    assert_same(on_host(loaded.model.state_dict()), on_host(loaded.plain.state_dict()))


@pytest.mark.cuda
def test_the_file_is_not_opened_while_its_weights_cannot_be_read(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "a bad sector")

    loaded = Loaded(tmp_path, "weights.pt")
    with all_away(loaded.model, host_budget=0):
        with monkeypatch.context() as patched, pytest.raises(OSError, match="bad sector"):
            patched.setattr(os, "preadv", fail)
            save_to_an_open_file(loaded.model, loaded.path)
        assert loaded.path.read_bytes() == loaded.contents
        loaded.check_steps()


def test_reading_the_file_or_writing_another_copies_nothing(tmp_path, written):
    loaded = Loaded(tmp_path)
    with all_away(loaded.model, host_budget=0):
        shutil.copy(loaded.path, tmp_path / "backup")
        loaded.check_steps()
        assert written == []


def test_removing_it_closes_the_file(tmp_path):
    def descriptors():
        links = [each for each in Path("/proc/self/fd").iterdir() if each.is_file()]
        return [each for each in links if each.resolve() == loaded.path]

    loaded = Loaded(tmp_path)
    with all_away(loaded.model, host_budget=0):
        loaded.check_steps()
        assert len(descriptors()) == 1
    gc.collect()
    assert descriptors() == []
