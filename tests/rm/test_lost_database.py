"""What a client makes of a leader's refusal, through the real guard and gRPC."""

import asyncio
import contextlib

import pytest

from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection, NoAnswer
from slacktide.api.v1.jobs_pb2 import SubmitRequest
from slacktide.api.v1.jobs_pb2_grpc import JobsServicer, JobsStub, add_JobsServicer_to_server
from slacktide.errors import Unreachable
from slacktide_rm import config
from slacktide_rm.access.certificates import from_own_authority, new_authority
from slacktide_rm.access.guard import AccessGuard
from slacktide_rm.access.tokens import Identity, Role, Tokens
from slacktide_rm.journal import Journal, JournalAway
from slacktide_rm.port import Port, new_server
from slacktide_rm.runtime import Runtime


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (JournalAway("in any words"), "cannot use its database"),
        (Unreachable("has not lost its database"), "no server answers"),
    ],
)
def test_a_lost_database_is_known_by_the_kind_of_error_and_not_by_its_words(tmp_path, error, said):
    class Failing(JobsServicer):
        async def Submit(self, request, context):
            raise error

    def submit(credentials):
        with contextlib.closing(Connection(credentials)) as connection:
            connection.has_answered = True
            connection.call(JobsStub, lambda jobs: jobs.Submit, SubmitRequest(), patience=0)

    async def scenario():
        with (
            contextlib.closing(Journal(tmp_path / "journal")) as journal,
            contextlib.closing(Runtime(journal, config.load(None))) as runtime,
        ):
            tokens, tls = Tokens(runtime), from_own_authority(new_authority())
            token = await tokens.issue(Identity(Role.USER, "ann"))
            port, server = (
                Port("127.0.0.1:0", tmp_path / "port"),
                new_server(AccessGuard(tokens, runtime)),
            )
            add_JobsServicer_to_server(Failing(), server)
            await port.answer_with(server, tls)
            try:
                await asyncio.to_thread(submit, Credentials(port.listen, token, tls.authority_pem))
            finally:
                await port.close()

    with pytest.raises(NoAnswer, match=said):
        asyncio.run(scenario())
