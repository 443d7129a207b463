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
