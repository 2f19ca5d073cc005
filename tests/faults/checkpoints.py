"""The slow parts of a move, in a shell that mirrors `checkpoints/coordinator.py`."""

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._protocol.messages import Ending, EndKind, Launch, SavedState
from slacktide.spec import Checkpoint
from tests.faults.process import Dump, Resume
from tests.faults.store import BLOB_BYTES
from tests.faults.world import Life

_PATIENCE_SECONDS = 6


class Checkpoints:
    def __init__(self, machine, agent, tell_keeper, settle):
        self._machine, self._world, self._agent = machine, machine.world, agent
        self._store, self._node = machine.network.store, agent.node
        self._tell_keeper, self._settle = tell_keeper, settle
        # By attempt: the life of its save or download, and the dump that the keeper was asked for.
        self.under_way, self._dumps = {}, {}

    def save(self, order):
        machine, attempt = self._machine, order.attempt
        work = self.under_way[attempt] = Work(self._world, self._agent.life, order)
        if order.checkpoint is Checkpoint.SELF:
            work.after(0.001, self._put_folder, work)
        elif machine.checkpoint_obstacle:
            work.after(0.001, self._fail, work, machine.checkpoint_obstacle)
        else:
            self._dumps[attempt] = dump = Dump(attempt)
            self._tell_keeper(dump)

    def dumped(self, dump):
        if self._dumps.get(dump.attempt) is dump:
            work = self.under_way[dump.attempt]
            if dump.failure:
                self._fail(work, dump.failure)
            else:
                self._call(work, self._begin_put, dump.image)

    def exited(self, attempt):
        if (dump := self._dumps.get(attempt)) and not dump.image:
            work = self.under_way[attempt]
            work.after(0, self._fail, work, "it had ended")

    def abort(self, attempt):
        if work := self.under_way.pop(attempt, None):
            work.alive = False
        if self._dumps.pop(attempt, None):
            self._tell_keeper(Resume(attempt))

    def fetch(self, launch):
        work = self.under_way[launch.attempt] = Work(self._world, self._agent.life, launch)
        if launch.stage.checkpoint is Checkpoint.PROCESS and self._machine.checkpoint_obstacle:
            work.after(0.001, self._fail, work, self._machine.checkpoint_obstacle)
        else:
            work.after(self._machine.seconds_of_copying(), self._call, work, self._get)
            self._world.tempt(self._machine, "download")

    def _put_folder(self, work):
        folder = self._machine.folders[work.order.attempt]
        self._machine.laws.copied(folder)
        self._call(work, self._begin_put, folder.task)

    def _begin_put(self, work, content):
        key = self._store.begin_put(self._machine.name, work.order.attempt)
        seconds = self._machine.seconds_of_copying()
        work.after(seconds, self._call, work, self._end_put, key, content)
        self._world.tempt(self._machine, "upload")

    def _end_put(self, work, key, content):
        self._store.end_put(key, content)
        order = work.order
        self._dumps.pop(order.attempt, None)
        self.abort(order.attempt)
        state = SavedState(key, BLOB_BYTES, self._world.now - work.began, order.run_seconds)
        self._node.saved(order.attempt, state, self._machine.clock())
        self._settle()
        self._world.tempt(self._machine, "end of the save")

    def _get(self, work):
        launch, machine = work.order, self._machine
        machine.images[launch.attempt] = self._store.get(
            machine.name, launch.attempt, launch.saved.key
        )
        self.abort(launch.attempt)
        self._node.inputs_ready(launch.attempt)
        self._settle()

    def _call(self, work, action, *arguments):
        """It waits a while for a server that is away."""
        try:
            if self._machine.network.reaches_server(self._machine):
                action(work, *arguments)
            elif self._world.now < work.began + _PATIENCE_SECONDS:
                work.after(0.5, self._call, work, action, *arguments)
            else:
                raise StoreFailed("the server does not answer")
        except BlobLost as error:
            self._fail(work, str(error), EndKind.CHECKPOINT_LOST)
        except StoreFailed as error:
            self._fail(work, str(error))

    def _fail(self, work, why, kind=EndKind.CANNOT_RESTORE):
        attempt = work.order.attempt
        self._world.note(f"{self._machine.name} agent", "cannot move", attempt, "since", why)
        self.abort(attempt)
        if isinstance(work.order, Launch):
            self._node.ended(attempt, Ending(kind, detail=why))
        else:
            self._machine.laws.seen["failed saves"] += 1
            self._node.save_failed(attempt, why, self._machine.clock())
        self._settle()


class Work(Life):
    """This is one `Save`, or the download for one `Launch`. It dies with its agent."""

    def __init__(self, world, agent_life, order):
        super().__init__(world, agent_life)
        self.order, self.began = order, world.now

    def _fire(self, action, arguments):
        if self._host.alive:
            super()._fire(action, arguments)
