//! Scripts on real engines, with a scripted resolver.

use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Semaphore, mpsc};

use super::arguments::Arguments;
use super::fault::Fault;
use super::script::Script;
use crate::target::{Name, Target};

const TIMEOUT: Duration = Duration::from_mins(2);
const MEMORY: usize = 8 << 20;

async fn resolve(name: Name) -> Vec<IpAddr> {
    tokio::task::yield_now().await;
    let addresses: &[&str] = match name.as_str() {
        "both.example" => &["fd00::7", "10.3.0.7"],
        "six.example" => &["fd00::6"],
        _ => &[],
    };
    addresses.iter().map(|address| address.parse().unwrap()).collect()
}

async fn load(text: &str) -> Result<Script, Fault> {
    Script::load(text.into(), TIMEOUT, MEMORY, resolve).await
}

fn function(body: &str) -> String {
    format!("function FindProxyForURL(url, host) {{ {body} }}")
}

fn arguments(host: &str) -> Arguments {
    Arguments::tunnel(&Target::parse(host, Some(443)).unwrap())
}

async fn ask(script: &Script, host: &str) -> Result<String, Fault> {
    script.ask(&arguments(host), resolve).await.map(|answer| answer.to_string())
}

/// Each line of `claims` is an expression that must be `true` after `prelude`.
async fn assert_all(prelude: &str, claims: &str) {
    let checks: String = (claims.trim().lines())
        .map(|claim| format!("if (({claim}) !== true) throw {:?};\n", claim.trim()))
        .collect();
    let script = load(&format!("{prelude}\n{}", function(&(checks + "return 'DIRECT'")))).await;
    assert_eq!(ask(&script.unwrap(), "a").await.unwrap(), "DIRECT");
}

#[tokio::test]
async fn name_helpers_answer_as_browsers_do() {
    let claims = r#"
        isPlainHostName("www") && !isPlainHostName("www.a") && !isPlainHostName("fd00::1")
        dnsDomainIs("www.a.example", ".a.example") && !dnsDomainIs("a.example", ".a.example")
        localHostOrDomainIs("www", "www.a") && localHostOrDomainIs("www.a", "www.a")
        !localHostOrDomainIs("www.b", "www.a") && !localHostOrDomainIs("ww", "www.a")
        dnsDomainLevels("www") === 0 && dnsDomainLevels("www.a.example") === 2
        shExpMatch("http://a/b/c", "*/b/*") && shExpMatch("", "*") && shExpMatch("a.b", "a.b")
        !shExpMatch("a", "a*a") && !shExpMatch("axb", "a.b") && !shExpMatch("ab", "*b*a*")
        shExpMatch("a1.b", "a?.*") && !shExpMatch("a1xb", "a?.b") && !shExpMatch(null, "10.*")
        shExpMatch("b7.x", "(a|b)[0-9].x") && !shExpMatch("c7.x", "(a|b)[0-9].x")
        alert() === undefined && getClientVersion() === "1.0"
    "#;
    assert_all("", claims).await;
}

#[tokio::test]
async fn address_helpers_answer_as_browsers_do() {
    let claims = r#"
        dnsResolve("BOTH.example.") === "10.3.0.7" && dnsResolve("10.0.0.1") === "10.0.0.1"
        [dnsResolve("unknown"), dnsResolve("six.example"), dnsResolve("a b")].every(a => a === null)
        dnsResolveEx("both.example") === "fd00::7;10.3.0.7" && dnsResolveEx("unknown") === ""
        isResolvable("both.example") && !isResolvable("six.example") && !isResolvable()
        isResolvableEx("six.example") && !isResolvableEx("unknown")
        isInNet("both.example", "10.3.9.9", "255.255.000.000")
        isInNet("200.1.2.3", "200.0.0.3", "255.0.0.255") && !isInNet("10.1.2.3", "10", "255")
        !isInNet(dnsResolve("unknown"), "0.0.0.0", "0.0.0.0")
        !isInNet("fd00::1", "0.0.0.0", "0.0.0.0") && !isInNet("11.0.0.1", "10.0.0.0", "255.0.0.0")
        isInNetEx("::ffff:192.168.100.5", "192.168.1.1/16") && !isInNetEx("::ffff:10.0.0.1", "11.0.0.0/8")
        isInNetEx("192.168.100.5", "::ffff:192.168.1.1/112") && !isInNetEx("10.0.0.1", "fd00::/8")
        isInNetEx("fd00::7", "fd00::/8") && !isInNetEx("fd00::7", "0.0.0.0/0")
        isInNetEx(dnsResolveEx("both.example"), "10.3.0.1/16") && !isInNetEx("10.0.0.1", "10.0.0.1")
        sortIpAddressList("10.0.0.2;FD00::2;9.0.0.1;::1") === "::1;FD00::2;9.0.0.1;10.0.0.2"
        sortIpAddressList("") === false && sortIpAddressList("10.0.0.2;a") === false
        convert_addr("192.168.0.1") === (0xc0a80001 | 0)
        isValidIpAddress("1.2.3.4") && !isValidIpAddress("1.2.3.256")
    "#;
    assert_all("", claims).await;
}

#[tokio::test]
async fn time_helpers_answer_as_browsers_do() {
    // It is Sunday, 31 December 2023, 23:30:15 in UTC, and five hours later locally.
    let clock = "
        const RealDate = Date, utc = Date.UTC(2023, 11, 31, 23, 30, 15);
        Date = function () {
            const now = new RealDate(utc), local = new RealDate(utc + 5 * 3600e3);
            for (const field of ['FullYear', 'Month', 'Date', 'Day', 'Hours', 'Minutes'])
                now['get' + field] = () => local['getUTC' + field]();
            return now;
        };";
    let claims = r#"
        weekdayRange("MON") && weekdayRange("SUN", "GMT") && !weekdayRange("MON", "FRI", "GMT")
        weekdayRange("FRI", "MON") && !weekdayRange("TUE", "SUN") && !weekdayRange("x", "SAT")
        dateRange(1) && dateRange("JAN") && dateRange(2024) && dateRange(31, "GMT") && !dateRange(2)
        dateRange(31, "DEC", "GMT") && !dateRange(30, "DEC", "GMT") && dateRange(1, "JAN", 2024)
        dateRange(1, 15) && !dateRange(1, 15, "GMT") && dateRange(28, 3) && dateRange(2020, 2024)
        dateRange("NOV", "FEB") && !dateRange("FEB", "DEC") && !dateRange("x", "DEC")
        dateRange(24, "DEC", 1, "JAN") && !dateRange(2, "JAN", 30, "DEC", "GMT")
        dateRange("OCT", 2023, "JAN", 2024) && !dateRange("OCT", 2023, "DEC", 2023)
        dateRange(1, "JUN", 2023, 31, "DEC", 2023, "GMT")
        !dateRange(1, "JUN", 2023, 31, "DEC", 2023)
        timeRange(4) && timeRange(23, "GMT") && timeRange(2, 4) && !timeRange(5, 22)
        timeRange(4, 0, 4, 30) && !timeRange(4, 31, 5, 0) && timeRange(22, 0, 6, 0)
        timeRange(23, 30, 15, 23, 30, 15, "GMT") && !timeRange(4, 30, 16, 5, 0, 0)
        !weekdayRange() && !dateRange() && !timeRange()
    "#;
    assert_all(clock, claims).await;
}

#[tokio::test]
async fn the_last_match_is_kept_on_regexp() {
    let claims = r#"
        R.$1 === "" && R.lastMatch === "" && R.lastParen === "" && R.input === ""
        /^(\w+):/.test(url) && R.$1 === "https" && R.$2 === "" && R.$_ === url
        !/(x)/.test("y") && R.$1 === "https"
        /(b)(x)?(c)/.exec("abcd").pop() === "c" && R.$2 === "" && R.$3 === "c" && R["$+"] === "c"
        R["$`"] + "|" + R["$&"] + "|" + R["$'"] === "a|bc|d"
        "a1b2".match(/(\d)/g).length === 2 && R.$1 === "2" && R.leftContext === "a1b"
        "a3b4".replace(/(\d)/g, "") === "ab" && R.$1 === "4"
        "a5b6".replace(/(?<n>\d)/g, () => R.$1 + R.rightContext) === "a5b6b6"
        "a7b".search(/(\d)/) === 1 && R.$1 === "7"
        (R.input = 8, R.$1 = "x", R.input === "8" && R.$1 === "7" && R.rightContext === "b")
    "#;
    assert_all("var R = RegExp;", claims).await;
}

#[tokio::test]
async fn a_script_that_only_calls_regexp_matches_at_full_speed() {
    assert_all("", "new RegExp ('a').exec.toString().includes('[native code]')").await;
}

#[tokio::test]
async fn old_and_new_styles_of_script_run() {
    for text in [
        "<!--\nfunction FindProxyForURL(u, h) { p = 010; with ({}) return 'PROXY a:' + p }\n-->",
        "const FindProxyForURL = () => 'PROXY a:8'",
        "FindProxyForURL = () => 'DIRECT'; FindProxyForURLEx = () => 'PROXY a:8'",
        "function dnsResolve() { return 'a' } FindProxyForURL = () => `PROXY ${dnsResolve()}:8`",
        "var on = isResolvable('both.example'); FindProxyForURL = () => on && 'PROXY a:8'",
    ] {
        assert_eq!(ask(&load(text).await.unwrap(), "a").await.unwrap(), "PROXY a:8", "{text}");
    }
}

#[tokio::test]
async fn a_long_chain_of_else_if_loads_and_an_endless_one_fails() {
    let branch = |n| format!("if (host == 'h{n}') return 'PROXY a:{n}'; else ");
    let chain: String = (1..=8000).map(branch).collect();
    let script = load(&function(&(chain + "return 'DIRECT'"))).await.unwrap();
    assert_eq!(ask(&script, "h8000").await.unwrap(), "PROXY a:8000");

    let endless = function(&("if (0); else ".repeat(200_000) + ";")).into();
    let fault = Script::load(endless, TIMEOUT, 8 * MEMORY, resolve).await.err().unwrap();
    assert!(fault.to_string().contains("call stack size"), "{fault}");
}

#[tokio::test]
async fn a_broken_script_does_not_load() {
    assert_eq!(load("").await.err(), Some(Fault::NoEntry));
    let syntax = load("var a;\n<html>").await.err().unwrap().to_string();
    assert!(syntax.contains("SyntaxError") && syntax.ends_with("at line 2"), "{syntax}");
}

#[tokio::test]
async fn a_failed_run_names_its_cause_and_spoils_no_other() {
    for (body, cause) in [
        ("\n\nmissing()", "threw ReferenceError: missing is not defined at line 3"),
        ("\ndnsDomainIs(null, 'a')", "at line 2"),
        ("throw 'no'", "threw no"),
        ("return", "returned undefined, not a string"),
        ("(function deep() { deep() })()", "call stack size"),
        ("JSON.parse('['.repeat(1e6))", "call stack size"),
        ("for (kept = []; ; ) kept.push('x'.repeat(1000))", "out of memory"),
        ("for (kept = {}; ; ) kept = { kept }", "out of memory"),
        ("new ArrayBuffer(1e9)", "out of memory"),
        ("for (var i = 0; ; i++) dnsResolve('host' + i)", "more than 100 names"),
    ] {
        let text = function(&format!("if (host == 'good') return 'DIRECT'; {body}"));
        let script = load(&text).await.unwrap();
        let fault = ask(&script, "bad").await.unwrap_err().to_string();
        assert!(fault.contains(cause), "{body}: {fault}");
        assert_eq!(ask(&script, "good").await.unwrap(), "DIRECT");
    }
}

#[tokio::test]
async fn a_script_that_leaks_keeps_answering() {
    let leak = "(globalThis.kept ??= []).push(new ArrayBuffer(1e6)); return 'DIRECT'";
    let script = load(&function(leak)).await.unwrap();
    for _ in 0..20 {
        assert_eq!(ask(&script, "a").await.unwrap(), "DIRECT");
    }
}

#[tokio::test]
async fn an_abandoned_run_ends() {
    for endless in [
        "for (;;);",
        "for (;;) try { for (;;); } catch (e) {} finally { continue }",
        "/(a+)+$/.test('a'.repeat(99) + '!')",
        "shExpMatch('a'.repeat(999), '*a?'.repeat(30) + '!')",
        "throw { toString() { for (;;); } }",
    ] {
        let body = format!("if (globalThis.ran) return 'PROXY spoilt'; ran = true; {endless}");
        let text =
            function(&format!("if (dnsResolve('both.example')) {{ {body} }} return 'DIRECT'"));
        let script = load(&text).await.unwrap();
        let (sender, mut started) = mpsc::unbounded_channel();
        let announce = |_| {
            sender.send(()).unwrap();
            async { vec![[10, 0, 0, 1].into()] }
        };
        let arguments = arguments("a");
        tokio::select! {
            answer = script.ask(&arguments, announce) => panic!("{endless}: {answer:?}"),
            _ = started.recv() => {}
        }
        // The same URL gets its turn only when the first run has left its thread.
        let answer = script.ask(&arguments, |_| async { Vec::new() }).await;
        assert_eq!(answer.unwrap().to_string(), "DIRECT", "{endless}");
    }
}

#[tokio::test]
async fn runs_that_loop_or_wait_leave_a_thread_for_the_others() {
    for stall in ["for (;;);", "/(a+)+$/.test('a'.repeat(99) + '!')", "dnsResolve('silent')"] {
        let body = format!("if (host != 'good') {{ dnsResolve('started'); {stall} }}");
        let script = Arc::new(load(&function(&format!("{body} return 'DIRECT'"))).await.unwrap());
        let started = Arc::new(Semaphore::new(0));
        let mut stalled = tokio::task::JoinSet::new();
        for index in 0..12 {
            let (script, started) = (script.clone(), started.clone());
            let resolve = move |name: Name| {
                let silent = name.as_str() == "silent";
                started.add_permits((!silent).into());
                async move { if silent { pending().await } else { Vec::new() } }
            };
            stalled
                .spawn(async move { script.ask(&arguments(&format!("h{index}")), resolve).await });
        }
        drop(started.acquire_many(12).await);

        assert_eq!(ask(&script, "good").await.unwrap(), "DIRECT");
        assert!(stalled.try_join_next().is_none(), "{stall}");
    }
}

#[tokio::test]
async fn a_run_that_starts_over_sees_nothing_of_the_stopped_one() {
    let body = "
        if (!globalThis[host]) {
            globalThis[host] = 'PROXY half-done';
            try { globalThis[host] = 'PROXY ' + dnsResolve('both.example') }
            catch (e) { globalThis[host] = 'PROXY caught' }
        }
        for (var i = 0; i < 2e5; i++);
        return globalThis[host]";
    let script = load(&function(body)).await.unwrap();
    // No lookup ends before all twelve have begun, which is more than there are threads.
    let barrier = &tokio::sync::Barrier::new(12);
    let resolve = |name| async move {
        barrier.wait().await;
        resolve(name).await
    };
    let calls: Vec<_> = (0..12).map(|index| arguments(&format!("h{index}"))).collect();
    for answer in join_all(calls.iter().map(|arguments| script.ask(arguments, resolve))).await {
        assert_eq!(answer.unwrap().to_string(), "PROXY 10.3.0.7:80");
    }
}

#[tokio::test]
async fn a_top_level_that_never_ends_times_out() {
    let limit = Duration::from_millis(50);
    let loaded = Script::load("for (;;);".into(), limit, MEMORY, resolve).await;
    assert_eq!(loaded.err(), Some(Fault::Timeout(limit)));
}
