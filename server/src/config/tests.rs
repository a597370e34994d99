use std::time::Duration;

use proptest::prelude::*;

use super::*;

fn load_config(contents: impl AsRef<[u8]>) -> Result<Config, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("t.toml");
    std::fs::write(&path, contents).unwrap();
    let config = Config::load(&path).and_then(|config| config.check().map(|()| config));
    config
        .map(|config| Config { key_file: KEY_NAME.into(), ..config })
        .map_err(|error| error.to_string())
}

#[test]
fn sizes_times_and_lists_accept_common_forms() {
    for (text, bytes) in [("'64MiB'", 64 << 20), ("'64 MB'", 64_000_000), ("67108864", 64 << 20)] {
        assert_eq!(load_config(format!("memory_budget = {text}")).unwrap().budget_bytes(), bytes);
    }
    let config =
        load_config("link_timeout = '500ms'\npartition_key = 0x8001\nleave_pinned = 0").unwrap();
    assert_eq!(config.link_timeout, Duration::from_millis(500));
    assert_eq!((config.partition_key, config.leave_pinned), (Some(0x8001), false));
    assert_eq!(
        load_config("devices = 'a:1, b'").unwrap(),
        load_config("devices = ['a:1', 'b']").unwrap()
    );
}

#[test]
fn encoding_and_line_endings_do_not_change_result() {
    let valid_text = "# caf\u{e9}\nengines = 2\ntransport = \"tcp\"\n";
    let utf16_bytes =
        format!("\u{feff}{valid_text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1_bytes = valid_text.chars().map(|character| character as u8).collect();
    let windows_text =
        format!("\u{feff}{}", valid_text.replace('\n', " \r\n").replace(" = ", "\t=\t"));
    for file_bytes in [
        utf16_bytes,
        latin1_bytes,
        valid_text.replace(' ', "\u{a0}").into(),
        windows_text.into_bytes(),
        valid_text.trim_end().into(),
    ] {
        assert_eq!(load_config(file_bytes).unwrap(), load_config(valid_text).unwrap());
    }
}

#[test]
fn error_names_line_and_allowed_values() {
    for (line, expected) in [
        ("engines = 9", "engines must be an integer from 1 to 8, not 9"),
        ("link_timeout = 30", "link_timeout must be a time with its unit"),
        ("chunk_size = '256k'", "a power of two, not \"256k\" (it equals 256000)"),
        ("transport = 'ib'", "\"auto\", \"rdma\" or \"tcp\", not \"ib\""),
        ("memory_budget = 64MiB", "needs quotes: memory_budget = \"64MiB\""),
        ("memory_buget = 1", "did you mean memory_budget?"),
        ("btl_openib_receive_queues = ''", "did you mean receive_queues?"),
        ("user_weights = { root = 2 }", "see the entry \"root\""),
        ("[server]", "remove [server]"),
        ("pipeline = false", "pipeline: duplicate key"),
        ("engines: 2", "each line must be `key = value`"),
    ] {
        let error = load_config(format!("pipeline = true\n\n{line}\n")).unwrap_err();
        assert!(error.contains("t.toml:3: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn sizes_follow_budget_and_excess_is_rejected() {
    let sizes = |text| load_config(text).map(|config| (config.chunk_bytes(), config.eager_bytes()));
    assert_eq!(sizes("memory_budget = '64 MiB'"), Ok((512 << 10, 16 << 10)));
    assert_eq!(sizes("memory_budget = '8 MiB'"), Ok((64 << 10, 8 << 10)));
    let error = sizes("memory_budget = '8 MiB'\nchunk_size = '1 MiB'").unwrap_err();
    assert!(error.contains("2 x chunk_size 1 MiB x chunks_in_flight 4 = 8 MiB"), "{error}");
    let error = sizes("memory_budget = '8 MiB'\nregistration_cache_size = '8 MiB'").unwrap_err();
    assert!(error.contains("+ 8.0 MiB of registration cache"), "{error}");
}

#[test]
fn printed_settings_round_trip() {
    let config =
        load_config("job_weights = { 'a \"b\"' = 3 }\ninterfaces = 'ib*, 10.0.0.0/8'").unwrap();
    assert_eq!(
        load_config(config.resolve_auto_values().to_toml()).unwrap(),
        config.resolve_auto_values()
    );
    let sample = Config::format_sample();
    let uncommented_sample = SETTINGS.iter().fold(sample.clone(), |text, setting| {
        text.replace(&format!("#{} =", setting.key), &format!("{} =", setting.key))
    });
    assert_eq!(load_config(uncommented_sample).unwrap(), load_config(sample).unwrap());
}

#[test]
fn reload_applies_quotas_and_lists_deferred_keys() {
    let mut config = load_config("").unwrap();
    assert_eq!(
        config.reload(&load_config("max_jobs_per_user = 2\nengines = 2").unwrap()),
        ["engines"]
    );
    assert_eq!((config.max_jobs_per_user, config.engines), (2, 1));
}

#[test]
fn manual_lists_every_setting() {
    let defaults = Config::default();
    let heading = |first_setting: &settings::Setting| {
        let reload_note =
            if first_setting.is_reloadable { "SIGHUP reloads these.\n\n" } else { "" };
        let columns = "| Setting | Default | Meaning | Allowed |\n|---|---|---|---|";
        format!("## {}\n\n{reload_note}{columns}\n", first_setting.section)
    };
    let page = listing::format_sections(heading, |setting| {
        let (default, help) = ((setting.write)(&defaults), setting.help.trim().replace('\n', ""));
        format!(
            "| `{}` | `{default}` | {help} | {} |\n",
            setting.key,
            (setting.describe_allowed_values)()
        )
    });
    crate::manual::check_generated_section("configuration.md", &page);
}

proptest! {
    #[test]
    fn any_value_is_rejected_or_round_trips(
        index in 0..SETTINGS.len(),
        value in r#"[-0-9]{1,20}|"[0-9.e]{1,20} ?[a-zA-Z]{0,3}"|[\[{"]?\PC{0,12}"#,
    ) {
        if let Ok(config) = Config::parse(&format!("{} = {value}", SETTINGS[index].key)) {
            let _ = config.check();
            prop_assert_eq!(Config::parse(&config.to_toml()), Ok(config));
        }
    }
}
