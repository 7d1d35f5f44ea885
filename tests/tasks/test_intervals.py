import numpy as np
import pytest
from scipy import stats

from anysize.metrics.intervals import Resampling
from simulated_scores import TASKS, Population, count_coverage


def mean_of(values):
    return lambda weights: {"score": weights @ values / weights.sum(axis=1)}


def by_source(sizes):
    return Resampling([(source, step) for source, size in enumerate(sizes) for step in range(size)])


@pytest.mark.parametrize("task", TASKS)
def test_the_intervals_of_the_real_scorers_cover_the_truth(task):
    coverage = count_coverage(Population(task, 30, 3, [1.2]), sources=6, trials=30)
    assert len(coverage) >= 6
    assert all(rows[:, 0].mean() >= 0.85 for rows in coverage.values())


@pytest.mark.parametrize(("sources", "log_odds"), [(4, 1), (12, 3.5), (60, 1), (60, 4)])
def test_intervals_and_tests_keep_their_level_when_the_images_of_a_source_are_alike(sources, log_odds):
    rng = np.random.default_rng(sources)

    def draw(sources):
        sizes = rng.integers(1, 10, sources)
        odds = log_odds + rng.normal(size=sources).repeat(sizes) + rng.normal(0, 0.4, sizes.sum())
        return sizes, 100 / (1 + np.exp(-odds))

    truth, counts = draw(50_000)[1].mean(), np.zeros(4)
    for _ in range(300):
        sizes, scores = draw(sources)
        resampling, hits = by_source(sizes), rng.uniform(0, 100, len(scores)) < scores
        intervals = [
            resampling.compute_intervals(mean_of(scores))["score"],
            resampling.rate_interval(hits, np.ones_like(hits)),
            Resampling.of_images(len(scores)).compute_intervals(mean_of(scores))["score"],
        ]
        noise = rng.normal(size=sources).repeat(sizes) + rng.normal(size=len(scores))
        is_noise = not resampling.test_differences(mean_of(noise))["score"].is_significant
        counts += [*(low <= truth <= high for low, high in intervals), is_noise]
    score, rate, ignoring_sources, noise = counts / 300
    assert 0.92 <= score <= 0.985
    assert 0.92 <= noise <= 0.985
    assert rate >= 0.92
    assert ignoring_sources < 0.85


def test_a_difference_of_means_is_students_paired_test():
    values = np.random.default_rng(0).uniform(-1, 2, 12)
    oracle = stats.ttest_1samp(values, 0)
    difference = Resampling.of_images(12).test_differences(mean_of(values))["score"]
    assert difference.p_value == pytest.approx(oracle.pvalue)
    assert difference.interval == pytest.approx(oracle.confidence_interval())
    adjusted = Resampling.of_images(12).test_differences(mean_of(values), comparisons=3)["score"]
    assert adjusted.p_value == pytest.approx(3 * oracle.pvalue)
    assert adjusted.interval == pytest.approx(oracle.confidence_interval(1 - 0.05 / 3))


@pytest.mark.parametrize(("images", "is_significant"), [(4, False), (8, True)])
def test_the_same_difference_on_every_image_is_a_sign_test(images, is_significant):
    difference = Resampling.of_images(images).test_differences(mean_of(np.ones(images)))["score"]
    assert difference.p_value == pytest.approx(stats.binomtest(images, images).pvalue)
    assert difference.is_significant == is_significant


def test_a_perfect_rate_is_as_certain_as_the_number_of_its_sources_allows():
    ones = np.ones(40)
    exact = stats.binomtest(40, 40).proportion_ci()
    assert Resampling.of_images(40).rate_interval(ones, ones) == pytest.approx(100 * np.array(exact), abs=2)
    assert by_source([10] * 4).rate_interval(ones, ones) == Resampling.of_images(4).rate_interval(ones[:4], ones[:4])
    assert Resampling.of_images(40).compute_intervals(mean_of(100 * ones))["score"].low < 95


def test_too_few_images_get_no_interval_and_a_sentence():
    pair, few = Resampling.of_images(2), Resampling.of_images(5)
    assert pair.compute_intervals(mean_of(np.array([50.0, 60.0]))) == {"score": None}
    assert pair.test_differences(mean_of(np.array([5.0, 6.0])))["score"] == (5.5, None, None)
    assert "too few images to tell" in pair.describe()
    assert "too few images for precise scores" in few.describe()
    assert "too few" not in Resampling.of_images(20).describe()
    has_defect = np.arange(20) < 2
    assert Resampling.of_images(20).rate_interval(has_defect, has_defect) is None


def test_one_video_is_resampled_in_consecutive_blocks_and_says_so():
    steps = np.random.default_rng(0).permutation(80)
    resampling = Resampling([(0, step) for step in steps.tolist()])
    assert (resampling.units == steps // 10).all()
    assert "too few sources to tell how the model does on a new one" in resampling.describe()


def test_the_work_is_bounded_for_any_number_of_sources():
    shapes = []
    Resampling.of_images(5000).compute_intervals(lambda weights: shapes.append(weights.shape) or {})
    assert shapes == [(31, 5000)]


def test_a_sample_without_a_miss_allows_for_one():
    resampling, errors, ones = Resampling.of_images(9), np.linspace(0.9, 1.1, 9), np.ones(9)
    recall = {"object_level.recall": (ones, ones)}
    assert (
        resampling.compute_intervals(mean_of(errors), recall, ["score"], 100)["score"].high > (errors.sum() + 100) / 10
    )
    assert resampling.compute_intervals(mean_of(90 * errors**0.01), recall)["score"].low < 90 * 9 / 10
