"""The report's opening, in plain words: how accurate, how sure, and what helped."""

from dataclasses import dataclass

from fewlabel.errors import counted
from fewlabel.reporting.wording import percent
from fewlabel.results import DistillResult, Estimate, FitResult, PretrainResult, Scores, wilson
from fewlabel.tasks import task_of

_SMALL_VOTE = 0.5


@dataclass(frozen=True)
class Verdict:
    headline: str
    accuracies: dict[str, Estimate]  # by what each describes
    sureness: str
    pretraining: str


def verdict(result: FitResult | PretrainResult | DistillResult) -> Verdict:
    if isinstance(result, DistillResult):
        return _of_a_student(result)
    if isinstance(result, PretrainResult):
        return Verdict(
            "This run holds an encoder. It has no classifier yet.",
            {},
            "It trained on labels, so it is an upper bound, not a method."
            if result.uses_labels
            else "Its accuracy depends on the labels that you give it.",
            _comparison(result.start, result.learnt)
            or f"It took {result.steps:,} steps. Nothing was measured to compare it by.",
        )
    return Verdict(
        result.verdict,
        _accuracies(result),
        _sureness(result),
        f"{_gain(result)} {_comparison(result.start, result.learnt)} {what_was_learnt(result)}",
    )


def _of_a_student(result: DistillResult) -> Verdict:
    accuracies = {
        "Agreement with the teacher": result.agreement,
        "The teacher's estimated accuracy": result.teacher_estimate,
    }
    return Verdict(
        f"This small model gives its teacher's answer for {percent(result.agreement.accuracy)} of "
        "new images.",
        {title: each for title, each in accuracies.items() if each},
        f"Each range is a 95% interval. The agreement is from {result.held_out:,} images that it "
        "did not train on. Its own accuracy has not been measured.",
        f"It learnt from its teacher alone. It is {result.speed_up:.1f} times as fast, and takes "
        f"{result.bytes / 1e6:.1f} MB.",
    )


def _accuracies(result: FitResult) -> dict[str, Estimate]:
    test = result.test
    accuracies = {
        "Measured on the test images": test and wilson(test.accuracy, test.count),
        f"Estimated for {task_of(result).wording.estimated}": result.estimate,
        "Estimated with classes equal": result.balanced_estimate,
    }
    return {title: each for title, each in accuracies.items() if each}


def _sureness(result: FitResult) -> str:
    ranges = "Each range is a 95% interval, on a scale from 0 to 100%."
    score = task_of(result).wording.score
    if test := result.test:
        estimates = " Trust it over the estimates, which come from the labels alone."
        return (
            f"{ranges} The first was measured on {test.count:,} test images, whose labels the "
            f"model never saw; with classes equal it is {percent(test.balanced_accuracy)}."
            f"{estimates if result.estimate else ''}"
        )
    if result.estimate is None:
        return "With one label, or one group, for each class, none can be held out to test on."
    held_out = f"{ranges} There was no test set, so a fifth of the labels was held out at a time."
    if result.random_labels == result.labelled:
        return f"{held_out} The labels are a random sample of the collection."
    return (
        f"{held_out} They are not known to be a random sample, so the {score} on other images "
        "may differ."
    )


def what_was_learnt(result: FitResult) -> str:
    """What the unlabelled images were used for."""
    steps = f"The encoder was trained on your images for {counted(result.steps, 'step')}."
    used = f"The classifier also learnt from {counted(result.unlabelled_used, 'unlabelled image')}."
    sentences = [steps] if result.steps and result.kept == "learnt" else []
    sentences += [used] if result.unlabelled_used else []
    if result.votes and result.votes[0] < _SMALL_VOTE:
        sentences.append("Your labels favoured the encoders' own output, so that counts most.")
    return " ".join(sentences) or "The classifier learnt from the labelled images alone."


def _gain(result: FitResult) -> str:
    """Yes or no only if the start's accuracy is outside the interval of the model's."""
    if result.learnt is None:
        return ""
    before, after = (
        wilson(each.test.accuracy, each.test.count) if each.test else each.estimate
        for each in (result.start, result.learnt)
    )
    if not (before and after):
        return "The labels are too few to tell."
    if after.low > before.accuracy:
        return "Yes."
    return "No." if after.high < before.accuracy else "The difference could be chance."


def _comparison(start: Scores | None, learnt: Scores | None) -> str:
    if start and learnt and start.test and learnt.test:
        before, after = start.test.accuracy, learnt.test.accuracy
        measure = "accuracy on the test images"
    elif start and learnt and start.estimate and learnt.estimate:
        before, after = start.estimate.accuracy, learnt.estimate.accuracy
        measure = "estimated accuracy"
    else:
        return ""
    return (
        f"Learning from your unlabelled images took the {measure} from {percent(before)} to "
        f"{percent(after)}."
    )
