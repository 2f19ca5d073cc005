"""This module translates YARN's access lists and queue mappings."""

from collections.abc import Iterable

from slacktide._formats.names import check_name
from slacktide.errors import InvalidInput
from slacktide_rm.config.queues import walk
from slacktide_rm.config.routing import MAX_MAPPINGS, Leaves
from slacktide_rm.config.values import MAX_NAMES, shown
from slacktide_rm.config.yarn import amounts
from slacktide_rm.config.yarn.properties import PREFIX, Properties
from slacktide_scheduler.settings import AccessList, QueueMapping, QueueSettings

SUBMIT = "acl_submit_applications"
ADMINISTER = "acl_administer_queue"

_MAPPINGS = "queue-mappings"
_PLACEHOLDERS = {"%user": "{user}", "%primary_group": "{group}"}


def access_list(properties: Properties, key: str, default: AccessList) -> AccessList:
    text = properties.untrimmed(key)
    if text is None:
        return default
    if text.count(",") >= MAX_NAMES:
        raise InvalidInput(f"{PREFIX}{key} has more than {MAX_NAMES:,} names: use a group")
    # The first space parts users from groups, even one at the start or after a comma.
    users, _, groups = text.partition(" ")
    if "*" in (users.strip(), groups.strip()):
        return AccessList(everybody=True)
    return AccessList(
        users=_names(properties, key, users, "user"),
        groups=_names(properties, key, groups, "group"),
    )


def _names(properties: Properties, key: str, listed: str, kind: str) -> frozenset[str]:
    names, unusable = set(), []
    for name in filter(None, map(str.strip, listed.split(","))):
        try:
            check_name(name, kind)
            names.add(name)
        except InvalidInput:
            unusable.append(name)
    if unusable:
        properties.lose(key, f"names that no {kind} can have are left out: {shown(unusable)}")
    return frozenset(names)


def mappings(properties: Properties, tree: Iterable[QueueSettings]) -> list[QueueMapping]:
    override = properties.get("queue-mappings-override.enable", amounts.boolean, False)
    if properties.get("mapping-rule-format", str.lower, "legacy") != "legacy":
        if _MAPPINGS in properties:
            properties.lose(_MAPPINGS, "YARN ignores it unless mapping-rule-format is legacy")
        return []
    leaves = Leaves(tree, suggest=False)
    parents = _parents_by_last_part(tree)
    rules = list(filter(None, map(str.strip, properties.get(_MAPPINGS, str, "").split(","))))
    if len(rules) > MAX_MAPPINGS:
        raise InvalidInput(f"{PREFIX}{_MAPPINGS} has more rules than the limit of {MAX_MAPPINGS:,}")
    found = []
    for rule in rules:
        parts = [part.strip() for part in rule.split(":")]
        if len(parts) != 3 or parts[0] not in ("u", "g") or not all(parts):
            raise InvalidInput(
                f"{PREFIX}{_MAPPINGS}: {shown(rule)} is not like u:USER:QUEUE or g:GROUP:QUEUE"
            )
        kind, name, queue = parts
        user = name if kind == "u" and name != "%user" else None
        group = name if kind == "g" else None
        try:
            if user or group:
                check_name(name, "user" if user else "group")
            target = leaves.target(_template(queue, parents))
        except InvalidInput as error:
            properties.lose(_MAPPINGS, f"the rule {shown(rule)} is left out: {error}")
        else:
            found.append(QueueMapping(queue=target, user=user, group=group, override=override))
    return found


def _parents_by_last_part(tree: Iterable[QueueSettings]) -> dict[str, list[str]]:
    parents: dict[str, list[str]] = {}
    for queue in walk(tree):
        if queue.children:
            parents.setdefault(queue.name.rpartition(".")[2], []).append(queue.name)
    return parents


def _template(queue: str, parents: dict[str, list[str]]) -> str:
    parts = queue.removeprefix("root.").split(".")
    for part in parts:
        if part not in _PLACEHOLDERS and any(mark in part for mark in "%{}"):
            raise InvalidInput(f"Slacktide has nothing like {shown(part)}")
    # YARN also knows a parent by its last part alone.
    if len(parts) > 1 and len(parents.get(parts[0], ())) == 1:
        parts[0] = parents[parts[0]][0]
    return ".".join(_PLACEHOLDERS.get(part, part) for part in parts)
