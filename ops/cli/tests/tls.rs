//! `rediss://`, against a server with a certificate made for the test.
#![cfg(feature = "tls")]

mod common;

use std::net::TcpStream;
use std::process::{Command, Stdio};

use common::builds::eventually;
use common::{Process, SECRET, free_port, stoker};

#[test]
#[ignore = "needs valkey-server and openssl"]
fn a_queue_is_reached_over_tls_only_if_each_side_trusts_the_other() {
    let home = tempfile::tempdir().unwrap();
    let start = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        Process(command.args(words).current_dir(&home).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    };
    for name in ["server", "other"] {
        let mut openssl = start(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} -keyout {name}.key
             -out {name}.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        ));
        assert!(openssl.0.wait().unwrap().success());
    }
    let port = free_port();
    let _server = start(&format!(
        "valkey-server --bind 127.0.0.1 --port 0 --tls-port {port} --tls-cert-file server.pem --tls-key-file server.key
         --tls-ca-cert-file other.pem"
    ));
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).ok());

    for (trusted, own, finding) in [
        ("server.pem", ["other.pem", "other.key"], "shares plans, but has no worker"),
        ("other.pem", ["other.pem", "other.key"], "certificate"),
        ("server.pem", ["", ""], "cannot be used"),
        ("server.pem", ["other.pem", "gone.key"], "cannot read"),
    ] {
        let mut doctor = stoker(home.path());
        doctor.env("STOKER_QUEUE_CERTIFICATE", own[0]).env("STOKER_QUEUE_KEY", own[1]);
        doctor.arg("doctor").env("STOKER_QUEUE_URL", format!("rediss://127.0.0.1:{port}")).env("STOKER_SECRET", SECRET);
        let report = String::from_utf8(doctor.env("SSL_CERT_FILE", trusted).output().unwrap().stdout).unwrap();
        assert!(report.contains(finding), "{report}");
    }
}
