"""Stand-ins for the vendors' tools, which print what the real ones do."""

import shlex

A100 = ("NVIDIA A100-SXM4-80GB", 81920)
DISPLAY = ("NVIDIA GeForce GT 1030", 2048)


def uuid(number):
    return f"GPU-{number:x}0c5e1d7-41aa-9b03-77e2-5d1f0a6c3b98"


def tool(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return {"PATH": str(folder), "ROCM_PATH": str(folder)}


def nvidia(folder, *cards, missing=()):
    """A card is its name, its MiB, and the profiles of any MIG slices."""
    table, listing = [], []
    for number, (name, mebibytes, *slices) in enumerate(cards):
        if number not in missing:
            table.append(f"{uuid(number)}, {name}, {mebibytes}, {'Enabled' if slices else '[N/A]'}")
            listing.append(f"GPU {number}: {name} (UUID: {uuid(number)})")
            listing += (
                f"  MIG {profile:<11} Device  {place}: (UUID: MIG-{number}{place}ab)"
                for place, profile in enumerate(slices)
            )
    script = f"""case "$*" in
    -L) printf '%s\\n' {shlex.join(listing)};;
    '--query-gpu=uuid,name,memory.total,mig.mode.current --format=csv,noheader,nounits')
        printf '%s\\n' {shlex.join(table)};;
    *) exit 2;;
    esac"""
    return tool(folder, "nvidia-smi", script)


def amd(folder, *cards):
    """A card is its name, its UUID and its GiB."""
    agents = [("CPU", "AMD EPYC 7763", "CPU-XX", 512), *(("GPU", *card) for card in cards)]
    report = "ROCk module is loaded\n==========\nHSA Agents\n==========\n" + "".join(
        f"""*******
Agent {number}
*******
  Name:                    gfx90a
  Uuid:                    {own:<35}
  Marketing Name:          {name:<35}
  Device Type:             {kind:<35}
  BDFID:                   {number * 256}
  Pool Info:
    Pool 1
      Segment:                 GLOBAL; FLAGS: COARSE GRAINED
      Size:                    {gibibytes * 2**20 - 16384}(0x3ffc000) KB
    Pool 2
      Segment:                 GROUP
      Size:                    64(0x40) KB
  ISA Info:
    ISA 1
      Name:                    amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-
"""
        for number, (kind, name, own, gibibytes) in enumerate(agents, 1)
    )
    unfiltered = '[ -z "${ROCR_VISIBLE_DEVICES+set}" ]'
    return tool(folder, "rocminfo", f"{unfiltered} && printf %s {shlex.quote(report)}")
