use gputrace_analysis::Kind;
use gputrace_simulator::{Fault, Rates, Scenario, trial};

#[test]
fn culprits_are_named_and_the_innocent_are_not() {
    let rates = Rates::of((0..216).map(Scenario::numbered)).unwrap();
    assert_eq!((rates.healthy, rates.most_ranks), (72, 1024));
    assert!(100 * rates.right >= 95 * rates.faulty, "{rates:#?}");
    assert!(100 * rates.false_accusations <= rates.healthy + rates.faulty, "{rates:#?}");
}

#[test]
fn summaries_alone_are_enough() {
    for (seed, fault) in
        (1..).zip([Fault::None, Fault::SlowDevice(1.3), Fault::SlowHost(0.5), Fault::SlowData(0.5)])
    {
        let trial =
            trial(Scenario { fault, summaries_only: true, steps: 150, ..Scenario::healthy(seed) }).unwrap();
        assert!(trial.is_right(), "{fault:?}: {}", trial.report.verdict);
    }
}

#[test]
fn the_onset_and_the_cost_are_those_that_were_put_in() {
    let quiet = Scenario {
        tensor: 2,
        data: 4,
        pipeline: 2,
        micro_batches: 4,
        steps: 60,
        noise: 0.005,
        loss: 0.0,
        victim: 11,
        ..Scenario::healthy(1)
    };
    let healthy = trial(quiet.clone()).unwrap().report;
    let slowed = trial(Scenario { fault: Fault::SlowDevice(1.5), from_step: 20, ..quiet }).unwrap().report;
    let (finding, steps) = (&slowed.findings[0], slowed.steps.unwrap());
    assert_eq!((&finding.ranks[..], &finding.nodes[..]), (&[11][..], &["node5".to_string()][..]));
    assert_eq!(finding.evidence["first_step"], 20);
    // Most ranks feel it only in their next step.
    assert!((20..=21).contains(&steps.changes[0].step), "{steps:?}");
    let lost_ns = 40 * (steps.changes[0].after_ns - healthy.steps.unwrap().median_ns);
    assert!((finding.lost_ns.unwrap() - lost_ns).abs() < lost_ns / 10, "{lost_ns} {finding:?}");
    assert!(healthy.slowdown.unwrap() < 1.1 && slowed.slowdown.unwrap() > 1.15);
    // Its tensor peer waits for it, and others wait for that peer.
    assert!(finding.evidence["waits"].as_array().unwrap().len() >= 2, "{finding:?}");
}

#[test]
fn without_kernels_most_culprits_are_found_and_nobody_is_accused_falsely() {
    let small = |scenario: &Scenario| scenario.ranks() <= 64;
    let rates =
        Rates::of((0..216).map(Scenario::numbered).filter(small).map(Scenario::without_kernels)).unwrap();
    assert_eq!(rates.false_accusations, 0, "{rates:#?}");
    // A sixth of the faults are imbalance, which takes kernels.
    assert!(100 * rates.right >= 70 * rates.faulty, "{rates:#?}");
    assert!(100 * (rates.right + rates.right_hints) >= 80 * rates.faulty, "{rates:#?}");
}

#[test]
fn without_kernels_summaries_tell_a_pipelines_stages_apart() {
    for (victim, fault) in [(0, Fault::None), (9, Fault::SlowData(0.5)), (21, Fault::LongLastStage(1.6))] {
        let shape = Scenario { tensor: 2, data: 4, pipeline: 4, micro_batches: 4, ..Scenario::healthy(1) };
        let scenario = Scenario { fault, victim, summaries_only: true, steps: 60, ..shape };
        let report = trial(scenario.without_kernels()).unwrap().report;
        let faults = report.findings.iter().filter(|finding| finding.kind.is_fault());
        let found = Vec::from_iter(faults.map(|finding| (finding.cause, finding.ranks.clone())));
        assert_eq!(found, Vec::from_iter((victim == 9).then(|| ("data", vec![9]))), "{}", report.verdict);
    }
}

#[test]
fn a_few_timed_steps_settle_why_a_rank_is_late() {
    let quiet = Scenario { buckets: 24, ..data_parallel() };
    let report = |factor, timed_steps| {
        trial(Scenario { fault: Fault::SlowDevice(factor), timed_steps, ..quiet.clone() }).unwrap().report
    };
    let (slight, heavy) = (report(1.1, 0..0), report(1.5, 0..0));
    assert_eq!(
        (slight.findings[0].kind, &slight.findings[0].evidence["late_ranks"][0]),
        (Kind::Late, &5.into())
    );
    assert!(slight.findings[0].ranks.is_empty() && slight.findings[0].action.contains("+kernels"));
    assert_eq!((heavy.findings[0].cause, &heavy.findings[0].ranks[..]), ("unknown", &[5][..]));
    assert!(heavy.untimed.unwrap().is_total() && heavy.slowdown.is_none());
    let (always, cost) = (report(1.5, 0..60), heavy.findings[0].lost_ns.unwrap());
    assert!((cost - always.findings[0].lost_ns.unwrap()).abs() < cost / 4, "{cost} {:?}", always.findings);
    assert!(always.untimed.is_none());

    for (factor, timed_steps) in [(1.1, 50..60), (1.5, 50..60), (1.5, 30..40)] {
        let settled = report(factor, timed_steps);
        let found =
            Vec::from_iter(settled.findings.iter().map(|finding| (finding.cause, &finding.ranks[..])));
        assert_eq!(found, [("compute", &[5][..])], "{}", settled.verdict);
        assert!((settled.untimed.unwrap().share - 50.0 / 60.0).abs() < 0.04);
    }
}

fn data_parallel() -> Scenario {
    let shape = Scenario { tensor: 1, data: 8, pipeline: 1, micro_batches: 2, ..Scenario::healthy(1) };
    Scenario { steps: 60, noise: 0.005, spread: 0.0, loss: 0.0, victim: 5, timed_steps: 0..0, ..shape }
}

#[test]
fn a_host_that_runs_ahead_of_its_untimed_device_changes_no_answer() {
    let [in_step, ahead] = [1, 10].map(|syncs_every| {
        let trial =
            trial(Scenario { fault: Fault::SlowDevice(1.5), syncs_every, ..data_parallel() }).unwrap();
        assert!(trial.is_right(), "{}", trial.report.verdict);
        trial.report.findings[0].lost_ns.unwrap()
    });
    assert!((ahead - in_step).abs() < in_step / 20, "{ahead} {in_step}");
}

#[test]
fn a_few_timed_steps_do_not_acquit_a_rank_that_is_seldom_slow() {
    let trial = trial(Scenario { fault: Fault::Gc(1.5), timed_steps: 50..58, ..data_parallel() }).unwrap();
    assert!(trial.is_right(), "{}", trial.report.verdict);
}

#[test]
fn windows_that_are_timed_in_part_show_no_idle_time() {
    let idle_share = |timed_steps| {
        let scenario = Scenario { summaries_only: true, steps: 120, timed_steps, ..data_parallel() };
        let time = trial(scenario).unwrap().report.ranks.swap_remove(0).device_time;
        time.idle_ns.unwrap() as f64 / time.span_ns.unwrap() as f64
    };
    let (always, briefly) = (idle_share(0..120), idle_share(22..66));
    assert!((always - briefly).abs() < 0.05, "{always} {briefly}");
}
