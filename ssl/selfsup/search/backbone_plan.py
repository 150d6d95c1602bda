"""What `auto` tries with class labels: to adapt a backbone, and to make a classifier of it."""

from __future__ import annotations

from typing import Any

from selfsup.ops import ranks
from selfsup.reports.verdict import verdict_of
from selfsup.search import choice
from selfsup.search.judges import BackboneJudge
from selfsup.search.searcher import Searcher
from selfsup.search.starts import starting_from
from selfsup.storage.auto import Candidate
from selfsup.storage.run_folder import read_summary

_TRY_SHARE = 0.06  # of the budget, for each try
_SHORTEST_TRY = 15.0  # seconds. A shorter try tells nothing, so the default gets all the time.
_ADAPTING_SHARE = 0.65  # of a classifier's budget. Self-training has the rest.


def find_backbone(searcher: Searcher) -> tuple[Candidate, str]:
    """The winner, and why."""
    start = _adapt(searcher, searcher.seconds)
    searcher.require_a_run("try", "final")
    return choice.decide(start, searcher.scored("final", "try"))


def find_classifier(searcher: Searcher) -> tuple[Candidate, str]:
    """Self-training from the best backbone, which is chosen by all the labels."""
    search, start = searcher.search, _adapt(searcher, _ADAPTING_SHARE * searcher.seconds)
    runs = searcher.scored("final", "try")
    base = choice.leader([*runs[:1], start, *runs[1:]])
    options = {"config": "selftrain", **starting_from(search.path(base))}
    if runs and "views" in runs[0].options:
        options["views"] = runs[0].options["views"]
    if searcher.judge.scored[0].labels.ndim == 2:  # type: ignore[union-attr]
        searcher.note("Images have several labels, so finetune takes the place of selftrain.")
        options |= {"config": "finetune", "data": search.request["val_data"]}
    searcher.conclude("classifier", "classifier", options, searcher.seconds, needed=True)
    searcher.require_a_run("classifier")
    winner = search.named("classifier")
    assert winner is not None
    # A resumed search keeps its classifier, even if other labels now favour another backbone.
    origins = (
        each for each in (start, *runs) if search.path(each) == winner.options.get("weights")
    )
    base = next(origins, base)
    folder, winner.speed = search.work_dir / winner.weights, base.speed
    winner.scores, verdict = ranks.from_first(
        lambda: (read_summary(folder).get("scores", {}), str(verdict_of(folder)))
    )
    return winner, f"The classifier starts from {base.name}. {verdict}"


def _adapt(searcher: Searcher, budget: float) -> Candidate:
    """Make the tries and the final run within `budget`, and return the best start."""
    start = choice.best(searcher.scored("start"))
    default = {"config": "simclr", **starting_from(start.weights)}
    for options in (_explore(searcher, start, default, _TRY_SHARE * budget), default):
        searcher.conclude("final", _name("final", options), options, budget)
    return start


def _explore(
    searcher: Searcher, start: Candidate, default: dict[str, Any], brief: float
) -> dict[str, Any]:
    """The options of the leading try. The views are chosen first, and then the teacher."""
    pretrained, teachers = "weights" in default, searcher.scored("teacher")
    teacher = choice.best(teachers) if teachers else None
    if teacher and (teacher.weights == start.weights or choice.best([start, teacher]) is start):
        teacher = None
        searcher.note(f"No teacher scores above {start.name}, so distill is not tried.")
    distilling = {"config": "distill", "teacher": teacher.weights} if teacher else {}

    def lead() -> dict[str, Any]:
        tries = searcher.scored("try")
        return {**choice.leader(tries).options} if tries else default

    if brief < _SHORTEST_TRY:  # random weights gain most from a teacher
        plan = default | ({} if pretrained else distilling)
        searcher.note(f"The time is too short for tries, so all of it goes to {plan['config']}.")
        return plan
    for views in (None, "overhead", "photo" if pretrained else "microscopy"):
        options = default | ({"views": views} if views else {})
        searcher.attempt("try", _name("try", options), options, brief)
    if teacher:
        judge, options = searcher.judge, lead() | distilling
        assert isinstance(judge, BackboneJudge)
        # The teacher's pass over the pool is cached for the final run, if there is time for it.
        one_pass = teacher.seconds * judge.pool_size / sum(map(len, judge.scored))
        more = one_pass if one_pass < 3 * brief else brief
        searcher.attempt("try", _name("try", options), options, brief + more)
    return lead()


def _name(role: str, options: dict[str, Any]) -> str:
    return "_".join(filter(None, [role, options["config"], options.get("views")]))
