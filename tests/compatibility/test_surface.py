import pytest

from tests.compatibility import record
from tests.compatibility.areas import AREAS


@pytest.mark.parametrize("area", AREAS)
def test_nothing_public_has_broken_and_all_of_it_is_recorded(area):
    recorded, current = record.read(area), record.gathered(AREAS[area]())
    broken, new = record.breaks(recorded, current), record.additions(recorded, current)
    assert not broken, "\n".join(["These would break users:", *broken])
    assert not new, "\n".join(["To keep these for ever, run python -m tests.compatibility", *new])


def test_every_recorded_area_is_still_looked_at():
    assert {path.stem for path in record.FOLDER.iterdir()} == AREAS.keys()
