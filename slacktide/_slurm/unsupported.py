"""Lists the options of sbatch and srun that Slacktide does nothing for, and refuses some.

An option may be passed over only if the job runs as it would on Slurm with that option.
"""

import re

from slacktide._formats.text import quoted
from slacktide._slurm.options import Given, names
from slacktide.errors import InvalidInput

# These say whom to charge, which a script from another cluster cannot know here.
_BOOKKEEPING = "A|account= q|qos= comment= wckey= profile= acctg-freq="
# These arrange several nodes or threads of a core, or only permit something.
_MOOT = """
    v|verbose contiguous spread-job use-min-nodes switches= k|no-kill? delay-boot=
    wait-all-nodes= s|oversubscribe time-min= hint= ntasks-per-core=
"""
_AS_IT_IS = "q|quiet|v|verbose|no|none"
# For each, the values that ask for what happens anyway, and what to do about any other. An empty
# value passes too, so that the command line can drop a script's directive.
_REFUSED = {
    "m|distribution=": (r"(block|cyclic|\*)([:,].*)?", "use block or cyclic"),
    "kill-on-invalid-dep=": ("yes", "a job whose dependency fails is always cancelled"),
    "prefer=": ("", "use --constraint"),
    "priority=": ("", "use --nice"),
    "L|licenses=": ("", "give the nodes a named resource, and use --gres"),
    "tmp=": ("0+[kmgt]?", "give the nodes with room a label, and use --constraint"),
    "threads-per-core=": ("1", ""),
    "cores-per-socket= sockets-per-node=": ("1", "use --cpus-per-task"),
    "B|extra-node-info=": (r"[1*](:[1*]){0,2}", "use --cpus-per-task"),
    "ntasks-per-socket=": ("", "use --ntasks"),
    "gpus-per-socket=": ("", "use --gpus"),
    "S|core-spec= thread-spec=": ("0", ""),
    "mem-bind=": (f"(({_AS_IT_IS}|local),?)+", "use numactl"),
    "gpu-bind=": (f"(({_AS_IT_IS}|closest),?)+", "give each srun its own --gpus"),
    "gres-flags=": ("disable-binding", ""),
    """reservation= deadline= cpu-freq= gpu-freq= power= network= reboot mcs-label= uid= gid=
    container= container-image= bb= bbf= export-file= cluster-constraint= batch=""": ("", ""),
}
OF_BOTH = f"{_BOOKKEEPING} {_MOOT} {' '.join(_REFUSED)} M|clusters,cluster="

# These ask for what srun does anyway, or only for its own messages.
_MOOT_IN_SRUN = "whole X|disable-status quit-on-interrupt slurmd-debug="
_REFUSED_IN_SRUN = {
    "cpu-bind,cpu_bind=": (f"(({_AS_IT_IS}|(thread|core|socket|ldom)s?),?)+", "use taskset"),
    """multi-prog het-group= bcast? resv-ports? I|immediate? prolog= epilog= task-prolog=
    task-epilog=""": ("", ""),
}
OF_SRUN = f"{_MOOT_IN_SRUN} {' '.join(_REFUSED_IN_SRUN)}"


def check(given: Given) -> list[str]:
    """Refuses an option with which the job would differ, and returns warnings."""
    rules = _REFUSED | _REFUSED_IN_SRUN
    for word, harmless, instead in ((w, *rules[words]) for words in rules for w in words.split()):
        [name] = names(word)
        if (value := given.get(name)) is None:
            continue
        if not word.endswith("=") or (value and not re.fullmatch(harmless, value, re.IGNORECASE)):
            shown = f"--{name} {quoted(value)}" if harmless else f"--{name}"
            raise InvalidInput(
                f"{shown} is not supported, and the job would differ: {instead or 'remove it'}"
            )
    ignored = [f"--{name}" for name in names(_BOOKKEEPING) if name in given]
    return [f"no effect on Slacktide: {', '.join(ignored)}"] if ignored else []
