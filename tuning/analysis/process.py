"""The analyst process: answers the front end's questions until it hangs up."""

from contextlib import suppress

from expertd.engine.protocol.errors import UserError
from expertd.engine.system.parent import Parent
from expertd.tuning.analysis.answers import analyse, compare
from expertd.tuning.reports.report import AnalysisRequest


def main() -> None:
    """At the server's own priority: a lower one gets no time on busy cores, which is when a job is wanted."""
    parent = Parent()
    with suppress(EOFError, ConnectionError):
        while True:
            asked = parent.receive()
            try:
                if isinstance(asked, AnalysisRequest):
                    parent.send(analyse(asked, lambda fraction: parent.send(float(fraction))))
                else:
                    parent.send(compare(*asked))
            except UserError as error:
                parent.send(error)


if __name__ == "__main__":
    main()
