"""Builds a guest's disk. The slow steps run outside the guest, and their results are kept."""

import os
import shutil
import subprocess
import sys
import tomllib

from tests.compatibility.test_upgrade import RELEASE_COMMIT
from tests.emulator.guide import CHECKOUT, steps

PACKAGES = (
    "systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,login,linux-image-cloud-amd64,"
    "initramfs-tools,python3-venv,criu,iproute2,procps,passwd"
)
_IN_GUEST = {
    "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": "/srv/wheels",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_QUIET": "1",
}
# The second serial port carries the results. The first has the console, and then the journal.
_UNIT = """\
[Unit]
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
WorkingDirectory=/srv/clone
Environment=NO_COLOR=1
ExecStart=/opt/slacktide/bin/python -u -m tests.emulator.checks {checks}
ExecStopPost=sh -c 'journalctl --no-pager --no-hostname --output short-monotonic > /dev/ttyS0'
StandardOutput=file:/dev/ttyS1
TimeoutStopSec=5min
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def debian_root(cache, suite):
    if not (root := cache / suite).exists():
        # Kept under another name until it is whole. What a failure left may still hold mounts.
        draft = cache / f"{suite}.{os.getpid()}"
        run("mmdebstrap", "--variant=apt", f"--include={PACKAGES}", suite, draft)
        draft.rename(root)
    return root


def install(root):
    """Install the working tree by the manual's commands, and the last release beside it."""
    shutil.rmtree(clone := root / "srv/clone", ignore_errors=True)
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in run(*listing, cwd=CHECKOUT, capture_output=True, text=True).stdout.split("\0"):
        if (CHECKOUT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, clone / name)
    _fetch_wheels(root, clone)
    (root / "usr/local/bin/slacktide").unlink(missing_ok=True)
    _inside(root, "cd /srv/clone", *(command for _, _, command, _ in steps("Install")))

    if not (root / f"opt/{RELEASE_COMMIT}/bin/slacktide").exists():
        (source := root / "srv" / RELEASE_COMMIT).mkdir(exist_ok=True)
        archive = run("git", "archive", RELEASE_COMMIT, cwd=CHECKOUT, capture_output=True).stdout
        run("tar", "-xC", source, input=archive)
        _fetch_wheels(root, source)
        venv = f"/opt/{RELEASE_COMMIT}"
        _inside(root, f"python3 -m venv {venv}", f"{venv}/bin/pip install /srv/{RELEASE_COMMIT}")
    _inside(root, *(f"ln -sfn {RELEASE_COMMIT} /{top}/last-release" for top in ("opt", "srv")))


def write_disk(root, disk, checks):
    (root / "etc/hostname").write_text("worker\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost worker\n")
    (root / "etc/systemd/system/checks.service").write_text(_UNIT.format(checks=" ".join(checks)))
    run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "4G", stdout=subprocess.DEVNULL)


def _fetch_wheels(root, source):
    project = tomllib.loads((source / "pyproject.toml").read_text())
    needs = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    record = root / f"srv/wheels/{source.name}.txt"
    if not record.exists() or record.read_text().splitlines() != needs:
        version = _inside(root, "python3 --version", capture_output=True, text=True).stdout.split()
        flags = "-qq", "--only-binary=:all:", "--python-version", version[1]
        run(sys.executable, "-m", "pip", "download", *flags, "--dest", record.parent, *needs)
        record.write_text("\n".join(needs))


def _inside(root, *commands, **options):
    script = "\n".join(commands)
    return run("chroot", root, "sh", "-ec", script, env=_IN_GUEST, **options)
