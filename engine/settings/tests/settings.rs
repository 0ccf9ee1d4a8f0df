//! How settings are read, and that their page is up to date.

use std::time::Duration;

use braid_settings::{Family, Level, Recording, Settings, Transport};

fn read(variables: &[(&str, &str)]) -> Result<(Settings, Vec<String>), String> {
    Settings::parse(&variables.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Vec<_>>())
}

#[test]
fn the_manual_matches_the_table() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(page, Settings::manual()).unwrap();
    }
    assert!(
        std::fs::read_to_string(page).unwrap() == Settings::manual(),
        "run this test again with UPDATE_DOCS=1"
    );
}

#[test]
fn the_defaults_are_nccls() {
    let (settings, warnings) = read(&[]).unwrap();
    assert_eq!((settings.timeout, settings.retries, settings.adaptive_threshold), (20, 7, 8192));
    assert_eq!((settings.socket_retries, settings.socket_retry_sleep), (34, Duration::from_millis(100)));
    assert!(settings.relaxed_ordering && settings.gid_index.is_none() && warnings.is_empty());
}

#[test]
fn our_values_may_be_typed_untidily() {
    for value in ["rdma", "RDMA", " rdma ", "\"rdma\"", "'Rdma'", "rdma\r"] {
        assert_eq!(read(&[("BRAID_TRANSPORT", value)]).unwrap().0.transport, Transport::Rdma, "{value:?}");
    }
    assert_eq!(read(&[("BRAID_TRANSPORT", "")]).unwrap().0.transport, Transport::Auto);
}

#[test]
fn a_bad_value_of_ours_is_an_error_that_names_it() {
    let error = read(&[("BRAID_TRANSPORT", "ib"), ("BRAID_GIVE_UP_MS", "5s")]).unwrap_err();
    assert!(error.contains("BRAID_TRANSPORT=\"ib\" is not one of auto, rdma, tcp"), "{error}");
    assert!(error.contains("BRAID_GIVE_UP_MS=\"5s\" is not a whole number"), "{error}");
}

#[test]
fn nccls_numbers_are_read_as_nccl_reads_them() {
    for (text, value, warns) in [
        ("0x60", Some(96), false),
        ("010", Some(8), false),
        (" 106\r", Some(106), false),
        ("-1", None, false),
        ("41,", Some(41), true),
        ("high", Some(0), true),
    ] {
        let (settings, warnings) = read(&[("NCCL_IB_TC", text)]).unwrap();
        assert_eq!((settings.traffic_class, !warnings.is_empty()), (value, warns), "{text:?}");
    }
}

#[test]
fn a_value_that_does_not_fit_is_warned_of() {
    let variables =
        [("NCCL_IB_TIMEOUT", "200"), ("NCCL_IB_RETRY_CNT", "-3"), ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33")];
    let (settings, warnings) =
        read(&[&variables[..], &[("NCCL_SOCKET_FAMILY", "AF_INET6")]].concat()).unwrap();
    assert_eq!((settings.timeout, settings.retries, settings.gid_range), (31, 7, None));
    assert_eq!((settings.socket_family, warnings.len()), (Some(Family::V6), 3));
    assert!(variables.iter().all(|(name, _)| warnings.iter().any(|warning| warning.contains(name))));
}

#[test]
fn a_bad_value_for_the_network_or_the_records_does_not_stop_the_other() {
    let variables = [("BRAID_TRANSPORT", "ib"), ("BRAID_LEVEL", "deep"), ("BRAID_DIR", "/records")];
    let (recording, warnings) = Recording::parse(&variables.map(|(name, value)| (name.into(), value.into())));
    assert_eq!((recording.directory.as_deref(), recording.level), (Some("/records"), Level::Operations));
    assert_eq!(
        warnings,
        ["BRAID_LEVEL=\"deep\" is not one of operations, proxy, steps, all; using its default"]
    );
    assert!(read(&variables[1..]).is_ok());
}
