"""What `auto` tries with boxes or masks: students, teachers, views, and then the pool."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from selfsup.search import choice
from selfsup.search.searcher import Searcher
from selfsup.search.starts import starting_from
from selfsup.storage.auto import Candidate
from selfsup.weights.heads import is_whole_detector

_TRY_SHARE = 0.08  # of the budget, for each try
_SHORTEST_TRY = 15.0  # seconds. A shorter try tells nothing, so the default gets all the time.
# A head on a frozen teacher is nearly trained after a try, and a student is far from it. So a
# teacher gets the final run only with this many times the student's score, and this many points.
_FAR_AHEAD, _LEAST_LEAD = 1.25, 3
_FEWEST_FOR_VIEWS = 5  # held-out images. Views differ too little for fewer to tell.
_OTHER_VIEWS = "inspection"  # any way up, and with the colours kept

_STUDENTS = {"detection": "detect", "segmentation": "segment"}
_FROZEN: dict[str, dict[str, Any]] = {
    "detection": {"config": "detect", "cfg_options": {"model.backbone.frozen_stages": -1}},
    "segmentation": {"config": "segment_linear"},
}


def find_model(searcher: Searcher) -> tuple[Candidate, str]:
    """The winner, and why."""
    request = searcher.search.request
    may_win = ("final", "try", *(() if request["backbone"] else ("fitted",)))
    plain, taught = _explore(searcher, "fitted" in may_win)
    pooled = plain | {"pool": request["data"]}
    # Each of these is tried only if the one before it has failed.
    finals = {"final_taught": pooled | taught} if taught else {}
    for name, options in (finals | {"final_pool": pooled, "final_labels": plain}).items():
        searcher.conclude("final", name, options, searcher.seconds, not searcher.scored(*may_win))
    searcher.require_a_run(*may_win)
    return choice.decide_among(searcher.scored(*may_win))


def _explore(searcher: Searcher, teacher_may_win: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the model that gets the final run, and those of its teacher, if any."""
    search, brief = searcher.search, _TRY_SHARE * searcher.seconds
    task, named_teacher = search.request["task"], search.request["teacher"]
    starts, teachers = (
        [each.weights for each in search.candidates if each.role == role]
        for role in ("start", "teacher")
    )
    student = {"config": _STUDENTS[task]}
    if brief < _SHORTEST_TRY:
        searcher.note(f"The time is too short for tries, so all of it goes to {starts[0]}.")
        return _under(student, starts[0], task), {"teacher": named_teacher} if named_teacher else {}
    for name, weights in _names("try", starts):
        searcher.attempt("try", name, _under(student, weights, task), brief)
    for name, weights in _names("teacher", teachers):
        searcher.attempt("fitted", name, _under(_FROZEN[task], weights, task), brief)
    tries, fitted = searcher.scored("try"), searcher.scored("fitted")
    teacher = choice.best(fitted) if fitted else None
    if not tries:
        return _under(student, starts[0], task), {}
    leader = choice.leader(tries)
    if teacher and teacher_may_win and _is_far_ahead(teacher, leader):
        searcher.note(f"{teacher.name} is far ahead of {leader.name}, so it gets the final run.")
        return teacher.options, {}
    if len(searcher.judge.scored[0]) >= _FEWEST_FOR_VIEWS and "views" not in leader.options:
        options = leader.options | {"views": _OTHER_VIEWS}
        searcher.attempt("try", f"{leader.name}_{_OTHER_VIEWS}", options, brief)
        leader = choice.leader(searcher.scored("try"))
    if teacher and choice.best([leader, teacher]) is teacher:
        return leader.options, {"teacher": search.path(teacher)}
    if teacher:
        searcher.note(f"No teacher scores above {leader.name}, so it labels the pool itself.")
    return leader.options, {}


def _is_far_ahead(teacher: Candidate, student: Candidate) -> bool:
    lead = choice.difference(teacher, student)
    least = max((_FAR_AHEAD - 1) * choice.score(student), _LEAST_LEAD * lead.full / 100)
    return lead.value > least and choice.leader([student, teacher]) is teacher


def _under(head: dict[str, Any], weights: str, task: str) -> dict[str, Any]:
    """The options that train `head` on `weights`. A pretrained detector has a head of its own."""
    if task == "detection" and is_whole_detector(weights):
        head = {"config": "detr"}
    return head | starting_from(weights)


def _names(role: str, sources: list[str]) -> list[tuple[str, str]]:
    """Each of the WEIGHTS `sources`, after a name for its run's folder."""
    stems = [re.sub(r"[^\w.-]+", "_", Path(each.rpartition(":")[2]).name) for each in sources]
    numbered = len(set(stems)) < len(stems)
    return [
        (f"{role}_{stem}" + f"_{number}" * numbered, source)
        for number, (stem, source) in enumerate(zip(stems, sources), 1)
    ]
