import pytest

from expertd.tuning.jobs.job import Job, TunedFor
from expertd.tuning.jobs.offer import CannotApply, check_offer
from expertd.tuning.jobs.store import Key
from tests.tuning.reports.made_up import NEW, made_up_job, made_up_report

KEY = Key("abc", "CUDA0", "none")
OFFER = made_up_job(made_up_report(), tuned_for=TunedFor(**KEY._asdict()))
FITS = {"job": OFFER, "key": KEY, "room_mib": NEW.size_mib, "max_size_mib": NEW.size_mib}


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ({"job": Job(status="running")}, "has not ended"),
        ({"job": Job(status="failed", error="The disk is full.")}, "no recommendation.*The disk is full"),
        ({"key": KEY._replace(model="def")}, "another model file"),
        ({"key": KEY._replace(device="Vulkan0")}, "another device .CUDA0.*Vulkan0"),
        ({"key": KEY._replace(load_mode="mmap")}, "another load mode"),
        ({"room_mib": 177}, "178 MiB no longer fits.*177 MiB"),
        ({"max_size_mib": 177}, "above the size limit of 177 MiB"),
    ],
)
def test_what_cannot_be_tried_is_refused_with_its_cause(difference, cause):
    check_offer(**FITS)
    with pytest.raises(CannotApply, match=cause):
        check_offer(**FITS | difference)
