"""A visit is one request of a signed-in person. It calls the gRPC services as they would."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

from slacktide.errors import AccessDenied, InvalidInput
from slacktide_rm.access.guard import ROLES, Context
from slacktide_rm.access.tokens import Identity
from slacktide_rm.web.site import Site
from slacktide_rm.web.trends import Trends

Data = dict[str, object]
Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Visit:
    site: Site
    trends: Trends
    who: Identity
    token: str = field(repr=False)
    query: Mapping[str, str]

    @property
    def now(self) -> float:
        return self.site.runtime.now()

    def text(self, name: str) -> str:
        return self.query.get(name, "")

    def number(self, name: str, most: int = 2**62) -> int:
        """0 if it is left out."""
        text = self.text(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
            raise InvalidInput(f"{name} must be a whole number of at most {most:,}")
        return int(text)

    async def call(
        self, service: str, method: Callable[[Q, Context], Awaitable[R]], request: Q
    ) -> R:
        if self.who.role not in ROLES[f"/slacktide.api.v1.{service}/{method.__name__}"]:
            raise AccessDenied(f"a {self.who.role} may not see this")
        return await method(request, cast(Context, self))

    def invocation_metadata(self) -> list[tuple[str, str]]:
        """All that a service asks of a call's context."""
        return [("authorization", self.token)]
