"""This module makes the provider that the settings name, and performs the fleet's calls on it."""

from pathlib import Path

from slacktide.errors import Refused
from slacktide_acquirer.config import Settings
from slacktide_acquirer.events import CallFailure, Outcome, ProviderCall, Verb
from slacktide_acquirer.providers import InDoubt, Provider, ProviderError
from slacktide_acquirer.providers.command import CommandProvider
from slacktide_acquirer.providers.process import ProcessProvider


def provider_for(settings: Settings, config: Path, prefix: str) -> Provider:
    timeout, config = float(settings.provider_timeout), config.absolute()
    if settings.command:
        return CommandProvider(settings.command, prefix, config.parent, timeout)
    if settings.process:
        folder = Path(settings.process.work_dir or settings.state_folder / "nodes")
        return ProcessProvider(settings.process, settings.node, folder, config)
    # Slow to import.
    from slacktide_acquirer.providers.docker import DockerProvider

    assert settings.docker
    return DockerProvider(settings.docker, settings.node, prefix, timeout)


def perform(provider: Provider, call: ProviderCall, invite: str = "") -> Outcome:
    try:
        match call.verb:
            case Verb.CREATE:
                provider.create(call.node, invite)
            case Verb.DELETE:
                provider.delete(call.node)
            case Verb.LIST:
                return provider.list()
    except (ProviderError, Refused, OSError) as error:
        return CallFailure(str(error), in_doubt=isinstance(error, InDoubt))
    return None
