import re
from dataclasses import replace

import pytest

from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.jobs.job import Job
from expertd.tuning.reports.change import Change
from expertd.tuning.reports.summary import summarize
from tests.tuning.reports.made_up import NEW, OLD, made_up_job, made_up_report


def trial(outcome="kept", measured=27.9, **fields):
    speeds = {"old": 18.6, "predicted": 29.1, "measured": measured}
    figures = {f"{kind}_tokens_per_second": speed for kind, speed in speeds.items()}
    figures |= {"old": OLD, "new": NEW, "tokens": 128, "uncertainty": 0.04}
    return Change(outcome=outcome, reason="", **figures | fields)


def speeds_in(text):
    """Every speed in these reports has two digits and a decimal, and no other figure has."""
    return set(re.findall(r"\b\d\d\.\d\b", text))


def over_the_limit(**fields):
    report = made_up_report(speed=15.5, **fields)
    return replace(report, table=report.table[1:])


def test_a_report_opens_with_three_lines_that_the_job_has_too():
    report = made_up_report()
    opening = report.render().split("\n\n")[0].splitlines()
    assert opening == [
        "What to do: Change the cache from 714 MiB at share 0 to 178 MiB at share 0.95.",
        "The gain:   50% ± 6% faster, from 20.2 to 30.3 tokens/s, prompt processing included.",
        "How sure:   Fairly sure. It is predicted from 5,000 logged tokens and not yet measured.",
    ]
    summary = made_up_job(report).model_dump()["summary"]
    assert [line[12:] for line in opening] == [summary["action"], summary["gain"], summary["confidence"]]


@pytest.mark.parametrize("markdown", [False, True])
def test_each_setting_has_one_speed(markdown):
    report = made_up_report()
    assert speeds_in(report.render(markdown)) == {"20.2", "30.3", "11.1"}
    assert speeds_in(report.render(markdown, trial())) == {"18.6", "27.9"}
    assert speeds_in(report.render(markdown, trial("rolled_back", 12.4))) == {"18.6", "12.4"}


@pytest.mark.parametrize(
    ("change", "action", "gain", "confidence"),
    [
        (trial(), "Nothing more.", "50% ± 6% faster", "Sure. A trial measured it over 128 tokens."),
        (trial(measured=18.8), "Nothing more.", "1% ± 4% faster", "Not sure, as the difference is within"),
        (trial("rolled_back", 12.4), f"Keep {OLD}.", "None. The trial was 33% ± 3% slower", "Sure."),
        (trial("rolled_back", None), f"Keep {OLD}.", "Unknown", "Not sure."),
        (trial("unchanged", None), "Change the cache", "50% ± 6% faster", "Fairly sure."),
        (trial("unchanged", None, old=NEW), f"Keep {NEW}, which was already", "None", "Nothing was measured"),
    ],
)
def test_the_lines_follow_the_trial(change, action, gain, confidence):
    summary = summarize(made_up_report(), change)
    assert summary.action.startswith(action)
    assert summary.gain.startswith(gain)
    assert summary.confidence.startswith(confidence)


def test_a_prediction_is_not_held_against_a_trial_from_another_setting():
    assert "predicted a gain of 50%" in summarize(made_up_report(), trial()).confidence
    assert "predicted" not in summarize(made_up_report(), trial(old=CacheSettings(9, 0.5))).confidence


def test_a_setting_that_lost_its_trial_is_not_offered_as_flags():
    assert "--moe-cache-mib 178" in made_up_report().render(change=trial())
    assert "--moe-cache-mib" not in made_up_report().render(change=trial("rolled_back", 12.4))


def test_applying_the_setting_in_force_says_that_it_is_saved():
    report, change = made_up_report(new=OLD), trial("unchanged", None, new=OLD)
    assert summarize(report, change).action == f"Keep {OLD}. The result is saved for the next start."
    overridden = trial("unchanged", None, new=OLD, overridden_by=("--moe-cache-mib 9",))
    assert summarize(report, overridden).action == f"Keep {OLD}."


def test_with_nothing_faster_it_says_so_and_points_to_a_restart():
    summary = summarize(made_up_report(new=OLD, advice=("Pin them.",)))
    assert summary.action == f"Keep {OLD}. A restart with other flags may gain more."
    assert summary.gain.startswith("None.")


@pytest.mark.parametrize(("limit", "named"), [(178, "size limit of 178 MiB"), (None, "size limit")])
def test_a_size_limit_is_named_as_the_cause_of_a_slowdown(limit, named):
    report = over_the_limit(size_limit_mib=limit)  # older reports do not hold the limit
    for change in (None, trial("rolled_back", 12.4)):
        assert "slower" in (gain := summarize(report, change).gain)
        assert gain.endswith(f"The {named} is the cause.")
    assert "limit" not in summarize(made_up_report(size_limit_mib=800), trial("rolled_back", 12.4)).gain


@pytest.mark.parametrize("noise", [{"step_error": 0.2}, {"stalled": 0.3}, {"core_wait": 0.5}])
def test_a_noisy_trial_is_not_trusted(noise):
    summary = summarize(made_up_report(), trial(**noise))
    assert summary.confidence.startswith("Not sure")
    assert "too busy to trust" in made_up_report().render(change=trial(**noise)).splitlines()[3]


def test_a_steady_load_that_the_fit_absorbs_is_not_trusted():
    report = made_up_report()
    summary = summarize(replace(report, speeds=replace(report.speeds, core_wait=0.8)))
    assert summary.contended and summary.action.startswith(f"Keep {OLD} for now")
    assert summary.confidence.startswith("Not sure")
    assert "waited for a core for up to 80% of its time" in summary.confidence


def test_it_says_why_a_faster_cell_is_passed_over():
    report = made_up_report()
    near = replace(report.recommendation, settings=CacheSettings(178, 0.9), tokens_per_second=30.5)
    assert "too close to call" not in report.render()
    assert "too close to call" in replace(report, table=(*report.table, near)).render()


def test_thin_traffic_gets_a_warning():
    report = made_up_report(new=OLD)
    own = replace(report, workload=replace(report.workload, own_tokens=4000))
    short = replace(
        report,
        workload=replace(report.workload, decode_tokens=300),
        recommendation=replace(report.recommendation, hit_rate=0.97),
    )
    assert summarize(report).warnings == []
    assert "own questions" in summarize(own).warnings[0]
    assert "log is short" in summarize(short).warnings[0]


def test_a_report_that_cannot_be_read_does_not_cost_its_job():
    job = Job.model_validate_json('{"id": "a", "status": "succeeded", "report": {"of": "the future"}}')
    assert (job.report, job.summary) == ({"of": "the future"}, None)


def test_a_change_that_a_size_limit_keeps_unmeasured_says_so():
    change = Change(outcome="kept", reason="It could not be checked.", old=OLD, new=NEW)
    summary = summarize(over_the_limit(size_limit_mib=178), change)
    assert summary.action == f"Nothing more. The cache went from {OLD} to {NEW}."
    assert (summary.gain[:7], summary.confidence) == ("Unknown", "Not sure. It could not be checked.")
