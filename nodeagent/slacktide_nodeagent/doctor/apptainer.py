"""This check has Apptainer start a container, whose image is the host's own programs."""

import os
import subprocess
import tempfile

from slacktide.errors import InvalidInput, Refused
from slacktide_nodeagent.accounts import Accounts
from slacktide_nodeagent.containers.apptainer import search_path
from slacktide_nodeagent.doctor.finding import Finding, limited, ok
from slacktide_nodeagent.keeper.apptainer import OPTIONS

_TIMEOUT_SECONDS = 60
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/usr")
_MOUNTED_ON = ("/dev", "/etc", "/proc", "/sys", "/tmp", "/var", "/var/tmp")


def check_apptainer(program: str, run_as: str | None) -> Finding:
    try:
        cause = _obstacle(program, run_as)
    except (InvalidInput, Refused, OSError) as error:
        return limited(f"Apptainer could not be tried: {error}", "check its install and run_as")
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_TIMEOUT_SECONDS} s"
    if not cause:
        return ok(f"Apptainer is at {program}, and started a trial container")
    step = "let ordinary accounts make user namespaces, or install Apptainer's setuid package"
    return limited(f"Apptainer can start no container: {cause}", step)


def _obstacle(program: str, run_as: str | None) -> str:
    # Root needs no user namespace, so its own success would say nothing of a user's task.
    accounts = Accounts(run_as=run_as, allow_root=False, logged_in_as=lambda: "nobody")
    account = accounts.of("nobody")
    with tempfile.TemporaryDirectory() as folder:
        image = f"{folder}/image"
        # Where nothing can be laid over an image, it must have each place that is mounted on.
        for path in ("", *_SYSTEM_FOLDERS, *_MOUNTED_ON):
            os.mkdir(image + path)
            os.chmod(image + path, 0o755)
        if account:
            os.chown(folder, account.uid, account.gid)
        mounts = [f"--bind={path}:{path}:ro" for path in _SYSTEM_FOLDERS if os.path.isdir(path)]
        trial = subprocess.run(
            [program, *OPTIONS, "--no-home", *mounts, image, "/bin/true"],
            cwd=folder,
            env={"PATH": search_path(program), "APPTAINER_CONFIGDIR": folder},
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    return (" ".join(trial.stderr.split())[-300:] or "it was killed") if trial.returncode else ""
