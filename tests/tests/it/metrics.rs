//! `/metrics`, as Prometheus and as a careless client meet it.

use std::{collections::BTreeSet, fs, io::Read, net::TcpListener, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use shaper::serve::DEFAULT_ADDRESS;
use shaper_tests::{
    Host, Outcome, Pair, SERVER, checkout,
    daemon::{Background, Daemon},
    udp::Sender,
    wait_for,
};

/// Between them, these rules give every metric a sample.
const RULES: &str = r#"
[[interface]]
name = "eth0"
[[interface.rule]]
name = "packets"
dport = [9000]
rate = "10packets/day"
[[interface.rule]]
name = "connections"
proto = "tcp"
per = "src"
rate = "10conn/s"
[[interface.rule]]
name = "bytes"
per = "total"
rate = "1gbit"
min-rate = "100mbit"
gauge = "file:reading"
gauge-low = 1
gauge-high = 2
"#;

fn shipped(name: &str) -> PathBuf {
    checkout().join("packaging/monitoring").join(name)
}

fn serving() -> Result<(Pair, Daemon)> {
    let pair = Pair::new()?;
    pair.server.write("rules.toml", RULES)?;
    pair.server.write("reading", "1")?;
    let daemon = Daemon::serve(&pair.server, "--config rules.toml")?;
    pair.server.shaper("attach --iface lo --rate unlimited --for 1h")?;
    wait_for("a reading", || Ok(daemon.metric("shaper_rule_reading{").is_ok()))?;
    Sender::new(&pair.client, (SERVER, 9000))?.burst(40)?;
    Ok((pair, daemon))
}

/// Fails unless promtool finds no fault in a scrape.
pub fn lint(host: &Host, metrics: &str) -> Result<()> {
    let scrape = fs::File::open(host.write("scrape", metrics)?)?;
    Outcome::of(host.command("promtool").args(["check", "metrics"]).stdin(scrape))?
        .success()
        .map(drop)
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("shaper_")).collect()
}

#[test]
fn promtool_accepts_the_scrape_and_the_alerts() -> Result<()> {
    let (Pair { server, .. }, daemon) = &serving()?;
    let metrics = daemon.metrics()?;
    assert!(!metrics.contains("10.0.0."), "{metrics}");
    lint(server, &metrics)?;
    let mut promtool = server.command("promtool");
    Outcome::of(promtool.args(["check", "rules"]).arg(shipped("alerts.yml")))?.success().map(drop)
}

#[test]
fn the_dashboard_the_alerts_and_the_manual_agree_with_the_scrape() -> Result<()> {
    let (_pair, daemon) = serving()?;
    let metrics = daemon.metrics()?;
    let samples: Vec<_> = metrics.lines().filter(|line| !line.starts_with('#')).collect();
    let samples = samples.join("\n");
    let served = names(&samples);
    for file in ["alerts.yml", "grafana.json"] {
        let text = fs::read_to_string(shipped(file))?;
        let named = names(&text);
        assert!(named.len() > 5 && named.is_subset(&served), "{file}: {:?}", &named - &served);
    }
    let manual = fs::read_to_string(checkout().join("docs/monitoring.md"))?;
    for name in served.iter().map(|name| name.trim_start_matches("shaper_")) {
        let pair = name.replace("_packets_total", "_*").replace("_bytes_total", "_*");
        assert!([name, &pair].iter().any(|n| manual.contains(&format!("`{n}`"))), "{name}");
    }
    Ok(())
}

#[test]
fn prometheus_scrapes_it_and_runs_each_query_of_the_dashboard() -> Result<()> {
    let (Pair { server, .. }, _daemon) = &serving()?;
    let config = format!(
        "{{global: {{scrape_interval: 1s, evaluation_interval: 1s}}, rule_files: [{:?}], \
         scrape_configs: [{{job_name: shaper, static_configs: [{{targets: ['{DEFAULT_ADDRESS}']}}]}}]}}",
        shipped("alerts.yml")
    );
    server.write("prometheus.yml", config)?;
    let prometheus = Background::start(server.command("prometheus").args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]))?;
    let query = |expression: &str| -> Result<Value> {
        let mut curl = server.command("curl");
        curl.args([
            "-s",
            "--noproxy",
            "*",
            "http://127.0.0.1:9090/api/v1/query",
            "--data-urlencode",
        ]);
        Ok(serde_json::from_str(&Outcome::of(curl.arg(format!("query={expression}")))?.success()?)?)
    };
    let has = |expression: &str| {
        query(expression).is_ok_and(|answer| answer["data"]["result"][0].is_object())
    };
    let dropped = r#"shaper_rule_dropped_packets_total{interface="eth0",rule="packets"}"#;
    wait_for("two scrapes", || Ok(has(&format!("{dropped} == 30 and rate({dropped}[1m])"))))
        .with_context(|| prometheus.output())?;

    let dashboard = fs::read_to_string(shipped("grafana.json"))?.replace("$__rate_interval", "1m");
    let variables = ["$instance", "$interface", "$rule"];
    let dashboard = variables.iter().fold(dashboard, |text, name| text.replace(name, ".*"));
    let dashboard: Value = serde_json::from_str(&dashboard)?;
    for panel in dashboard["panels"].as_array().context("no panels")? {
        let targets = panel["targets"].as_array().context("no targets")?;
        let expressions: Vec<_> = targets.iter().filter_map(|t| t["expr"].as_str()).collect();
        for expression in &expressions {
            assert_eq!(query(expression)?["status"], "success", "{expression}");
        }
        assert!(expressions.into_iter().any(has), "{} is empty", panel["title"]);
    }

    fs::remove_file(server.dir().join("reading"))?;
    wait_for("an alert", || Ok(has(r#"ALERTS{alertname="ShaperGaugeStale",rule="bytes"}"#)))
}

#[test]
fn it_is_on_loopback_and_read_only() -> Result<()> {
    let host = Host::new()?;
    let daemon = Daemon::serve(&host, "")?;
    let listening = host.run("ss -Hltn")?;
    assert!(
        listening.lines().count() == 1 && listening.contains(" 127.0.0.1:9742 "),
        "{listening}"
    );
    let huge = format!("GET /metrics HTTP/1.1\r\nPadding: {}", "x".repeat(20_000));
    for (request, status) in [
        ("HEAD /metrics HTTP/1.1", "200"),
        ("GET /metrics?a=b HTTP/1.0", "200"),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 1000000000", "405"),
        ("GET / HTTP/1.1", "404"),
        ("nonsense", "400"),
        (&huge, "431"),
    ] {
        let answer = daemon.ask(&format!("{request}\r\n\r\n"))?;
        assert_eq!(answer.split(' ').nth(1), Some(status), "{answer}");
    }
    Ok(())
}

#[test]
fn idle_connections_are_closed_and_keep_no_scraper_out() -> Result<()> {
    let daemon = Daemon::serve(&Host::new()?, "")?;
    let idle: Vec<_> = (0..200).map(|_| daemon.connect()).collect::<Result<_>>()?;
    assert_eq!(daemon.metric("shaper_build_info")?, 1.0);
    assert!(fs::read_dir(format!("/proc/{}/fd", daemon.process.pid()))?.count() < 100);
    for mut connection in idle {
        assert_eq!(connection.read(&mut [0])?, 0);
    }
    Ok(())
}

#[test]
fn a_taken_port_stops_serve_only_if_it_was_asked_for() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    server.write("rules.toml", RULES)?;
    let squatter = server.enter(|| TcpListener::bind(DEFAULT_ADDRESS))?;
    let asked = server.try_shaper("serve --config rules.toml --listen 9742")?;
    assert!(asked.code == Some(1) && asked.stderr.contains("127.0.0.1:9742"), "{asked:?}");
    assert!(server.stats("eth0").is_err(), "a failed start changed the rules");

    let daemon = Daemon::serve(&server, "--config rules.toml")?;
    assert_eq!(server.stats("eth0")?.rules.len(), 3);
    drop(squatter);
    daemon.process.wait_for_output("metrics are at")?;
    daemon.metrics()?;
    drop(daemon);

    let _daemon = Daemon::serve(&server, "--no-metrics")?;
    assert_eq!(server.run("ss -Hltn")?, "");
    Ok(())
}
