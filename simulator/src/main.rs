//! `gputrace-simulator rates FIRST_SEED COUNT` measures the analyses, and `gputrace-simulator large STORE`
//! writes the benchmark's job of 1,024 ranks and 1,000 steps. `summarised RANKS STORE` writes one in summary mode.

use gputrace_simulator::{Fault, Rates, Scenario};
use gputrace_store::Store;

const SWEEP_SCENARIOS: u64 = 40;

fn print(name: &str, rates: &Rates) {
    let Rates { healthy, faulty, right, false_accusations, right_hints, wrong_hints, most_ranks, .. } = rates;
    let hints = match right_hints + wrong_hints {
        0 => String::new(),
        all => format!(", {all} only late, of which {right_hints} right"),
    };
    println!(
        "{name}: {right} of {faulty} faults right, {false_accusations} false accusations{hints}, {healthy} healthy, up to {most_ranks} ranks"
    );
}

fn print_in_full(name: &str, scenarios: impl Iterator<Item = Scenario> + Send) -> anyhow::Result<()> {
    let rates = Rates::of(scenarios)?;
    rates.failures.iter().for_each(|failure| println!("{failure}"));
    print(name, &rates);
    Ok(())
}

fn rates(first: u64, count: u64) -> anyhow::Result<()> {
    let all = || (first..first + count).map(Scenario::numbered);
    print_in_full("All kinds", all())?;
    let small = || {
        (first..)
            .map(Scenario::healthy)
            .filter(|scenario| scenario.ranks() <= 64)
            .take(SWEEP_SCENARIOS as usize)
    };
    for percent in [5, 8, 10, 12, 15] {
        let fault = Fault::SlowDevice(1.0 + f64::from(percent) / 100.0);
        print(
            &format!("One device {percent}% slow"),
            &Rates::of(small().map(|scenario| Scenario { fault, ..scenario }))?,
        );
    }
    let faults =
        [Fault::None, Fault::SlowDevice(1.3), Fault::SlowHost(0.5), Fault::SlowData(0.5)].into_iter().cycle();
    let summarised = || {
        let faulty = small().zip(faults.clone());
        faulty.map(|(scenario, fault)| Scenario { fault, summaries_only: true, steps: 150, ..scenario })
    };
    print_in_full("Summaries only", summarised())?;
    print_in_full("No kernels", all().map(Scenario::without_kernels))?;
    print_in_full("No kernels, summaries only", summarised().map(Scenario::without_kernels))
}

fn large(location: &str) -> anyhow::Result<()> {
    let shape =
        Scenario { tensor: 8, data: 128, pipeline: 1, micro_batches: 1, steps: 1000, ..Scenario::healthy(0) };
    let scenario =
        Scenario { fault: Fault::SlowDevice(1.3), victim: 517, from_step: 400, has_numbers: true, ..shape };
    write(location, "large", &scenario)
}

/// Ranks come in nodes of eight. The sixth past the middle is slow from step 50.
fn summarised(ranks: usize, location: &str) -> anyhow::Result<()> {
    anyhow::ensure!(ranks >= 16 && ranks.is_multiple_of(8), "RANKS must be a multiple of 8, from 16");
    let shape = Scenario {
        tensor: 8,
        data: ranks / 8,
        pipeline: 1,
        micro_batches: 1,
        steps: 150,
        ..Scenario::healthy(0)
    };
    let (fault, victim) = (Fault::SlowDevice(1.3), ranks / 2 + 5);
    write(location, "summarised", &Scenario { fault, victim, from_step: 50, summaries_only: true, ..shape })
}

fn write(location: &str, job: &str, scenario: &Scenario) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        gputrace_simulator::write(&Store::create(location).await?, &job.parse()?, scenario).await
    })
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rates", first, count] => rates(first.parse()?, count.parse()?),
        ["large", store] => large(store),
        ["summarised", ranks, store] => summarised(ranks.parse()?, store),
        _ => anyhow::bail!(
            "usage: gputrace-simulator rates FIRST_SEED COUNT | large STORE | summarised RANKS STORE"
        ),
    }
}
