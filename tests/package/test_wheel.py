"""The wheel, and its commands in an environment that has nothing else."""

import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.harness import children_of, wait_until
from tests.package.environment import SHORT_JOB

COMMANDS = ["lockstep", "lockstep-coordinator", "lockstep-worker"]
GLIBC = re.compile(r"(linux-vdso|ld-linux-x86-64|lib(c|m|dl|rt|pthread|resolv))\.so\.\d")
with_cuda = pytest.mark.skipif(not os.environ["LOCKSTEP_CUDA_ROOT"], reason="built without CUDA")


@pytest.fixture
def prefix(plain):
    return plain.site_packages / "lockstep/prefix"


@pytest.fixture
def driver(prefix, tmp_path):
    """A folder with a libcuda.so.1 that loads, and has none of the driver's functions."""
    (tmp_path / "driver").mkdir()
    shutil.copy(prefix / "lib/lockstep/libz.so.1", tmp_path / "driver/libcuda.so.1")
    return tmp_path / "driver"


def test_the_demo_trains_without_the_toolchain_or_nvidias_libraries(plain, bare_host, tmp_path):
    plain.assert_trains_the_demo(tmp_path / "run", within=bare_host)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_the_wheels_version(plain, wheel, command):
    assert plain.run(command, "--version").stdout == f"{command} {wheel.name.split('-')[1]}\n"


def test_the_tag_names_the_newest_glibc_that_a_file_needs(wheel):
    with zipfile.ZipFile(wheel) as archive:
        contents = (archive.read(name) for name in archive.namelist() if "/share/" not in name)
        needed = [int(n) for data in contents for n in re.findall(rb"\0GLIBC_2\.(\d+)", data)]
    assert wheel.name.endswith(f"-py3-none-manylinux_2_{max(needed)}_x86_64.whl")


def test_cpu_work_loads_only_glibc_from_the_host(prefix):
    for program in [*prefix.glob("bin/*"), *prefix.glob("libexec/*-cpu")]:
        lines = subprocess.check_output(["ldd", program], text=True).splitlines()
        outside = [Path(line.split()[0]).name for line in lines if str(prefix) not in line]
        assert [name for name in outside if not GLIBC.fullmatch(name)] == []


def test_the_wheel_fits_an_index_and_has_its_libraries_licences(wheel, prefix):
    assert wheel.stat().st_size < 100 << 20
    licenses = prefix / "share/lockstep/licenses"
    for package in ["libgrpc", "onednn", "libgloo0"]:
        assert f"\n{package} " in (licenses / "NOTICE").read_text()
        assert any((licenses / package).iterdir())


def test_every_module_compiles_on_the_systems_python(plain, prefix):
    plain.run("python", "-m", "compileall", "-f", "-q", prefix.parent)


def test_find_prefers_lockstep_bin_and_then_the_wheels_program_to_path(plain, prefix, tmp_path):
    find = ["python", "-c", "from lockstep import programs; print(programs.find('lockstep'))"]
    assert plain.run(*find, PATH=plain.bin).stdout == f"{prefix}/bin/lockstep\n"
    assert plain.run(*find, LOCKSTEP_BIN=plain.bin).stdout == f"{plain.bin}/lockstep\n"
    assert f"is {tmp_path}" in plain.run(*find, LOCKSTEP_BIN=tmp_path, expect=1).stderr


def test_a_killed_worker_is_replaced_and_sigterm_leaves_no_process(plain, spawn, tmp_path):
    run = tmp_path / "run"
    arguments = ["train", plain.demo, "--run-dir", run, "--set", "steps=100000"]
    train = spawn(plain.bin / "lockstep", *arguments, env=plain.variables)
    wait_until((run / "endpoints.json").exists)
    wait_until(lambda: plain.history(run))
    # The command has turned into the program, which is therefore the daemons' parent.
    workers = [pid for pid, name in children_of(train).items() if "worker" in name]
    assert len(workers) == 4
    os.kill(workers[0], signal.SIGKILL)
    wait_until(lambda: any(row["kind"] == "recovery" for row in plain.history(run, "--events")))
    daemons = children_of(train)
    train.terminate()
    train.communicate(timeout=60)
    assert train.returncode == 1
    assert not any(Path(f"/proc/{pid}").exists() for pid in daemons)


def test_a_closed_pipe_ends_a_command_as_it_ends_the_program(plain, prefix):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        codes = [
            subprocess.run([folder / "lockstep", "--help"], stdout=closed, check=False).returncode
            for folder in (plain.bin, prefix / "bin")
        ]
    assert codes[0] == codes[1]


@with_cuda
@pytest.mark.parametrize(
    ("has_driver", "cause"), [(False, "no NVIDIA driver"), (True, "its extra [cuda]")]
)
def test_a_cuda_job_says_what_the_host_lacks(plain, bare_host, driver, has_driver, cause):
    run = driver.parent / "run"
    arguments = ["train", plain.demo, "--run-dir", run, *SHORT_JOB, "--set", "device=cuda"]
    variables = {"LD_LIBRARY_PATH": driver} if has_driver else {}
    said = plain.run("lockstep", *arguments, expect=2, within=bare_host, **variables).stderr
    assert "device is cuda, but" in said
    assert cause in said
    assert not list(run.glob("checkpoints/*"))


@with_cuda
def test_the_cuda_worker_runs_on_libraries_where_nvidias_wheels_put_them(plain, driver):
    root = Path(os.environ["LOCKSTEP_CUDA_ROOT"])
    nvidia = plain.site_packages / "nvidia"
    links = [nvidia / "cu13/lib/libcublasLt.so.13", nvidia / "nccl/lib/libnccl.so.2"]
    try:
        for link in links:
            link.parent.mkdir(parents=True)
            link.symlink_to(next(root.rglob(link.name), f"/usr/lib/x86_64-linux-gnu/{link.name}"))
        probe = plain.run("lockstep-worker", "--probe", LD_LIBRARY_PATH=driver, LD_DEBUG="libs")
    finally:
        shutil.rmtree(nvidia)
    assert re.search(r"^nccl: [1-9]", probe.stdout, re.MULTILINE)
    loaded = re.findall(r"calling init: (.*/lib(?:cublasLt|nccl)\.so.*)", probe.stderr)
    assert {Path(os.path.normpath(path)) for path in loaded} == set(links)
