"""Sends the files of `--file` ahead of their job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from slacktide._rpc.connection import Connection
from slacktide._rpc.transfer import Transfers
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec


def send_files(connection: Connection, spec: JobSpec) -> JobSpec:
    """The job, with each stage's files on the server. Until it is submitted, nothing uses them."""
    wanted = dict.fromkeys(tuple(stage.files) for stage in spec.stages if stage.files)
    if not wanted:
        return spec
    # Hashing loads OpenSSL, which a job with no files does not need.
    from slacktide._submit.file_listing import list_files, reader_of

    with _naming_the_option():
        listings = {paths: list_files(paths) for paths in wanted}
        bundles = {
            paths: Transfers(connection).upload(list(listing), reader_of(listing))
            for paths, listing in listings.items()
        }
    stages = [
        replace(stage, files=(), bundle=bundles[tuple(stage.files)]) if stage.files else stage
        for stage in spec.stages
    ]
    return replace(spec, stages=stages)


def bytes_to_send(spec: JobSpec) -> int:
    """The files are checked as for sending them."""
    from slacktide._submit.file_listing import list_files

    wanted = {tuple(stage.files) for stage in spec.stages if stage.files}
    with _naming_the_option():
        return sum(entry.size for paths in wanted for entry in list_files(paths))


@contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"file: cannot read {error.filename!r}: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"file: {error}") from None
