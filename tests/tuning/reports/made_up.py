"""Reports and jobs with chosen figures, each unlike every other."""

from dataclasses import asdict

from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.jobs.job import Job, Recommendation
from expertd.tuning.reports.figures import FittedSpeeds, Prediction, Workload
from expertd.tuning.reports.report import Report

OLD, NEW = CacheSettings(714, 0.0), CacheSettings(178, 0.95)


def made_up_report(old=OLD, new=NEW, speed=30.3, **fields):
    current = Prediction(old, 20.2, 24.4, 0.04, 0.8)
    best = current if new == old else Prediction(new, speed, 36.6, 0.04, 0.5)
    report = {
        "recommendation": best,
        "current": current,
        "gain": best.tokens_per_second / current.tokens_per_second - 1,
        "gain_uncertainty": 0.0 if new == old else 0.06,
        "table": (current, best, Prediction(CacheSettings(0, 0.0), 11.1, 12.2, 0.04, 0.0)),
        "classlru": new,
        "speeds": FittedSpeeds(2.5, 8.0, 1, 5.0, 3.0, 0.4, 0.9, 0.02),
        "workload": Workload(5000, 900, 0, 0),
    }
    return Report(**report | fields)


def made_up_job(report, **fields):
    best = asdict(report.recommendation)
    recommendation = Recommendation(**best["settings"], **best, gain=report.gain)
    return Job(**{"status": "succeeded", "recommendation": recommendation, "report": asdict(report)} | fields)
