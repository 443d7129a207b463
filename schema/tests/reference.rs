use gputrace_schema::reference::tables_markdown;

#[test]
fn the_table_reference_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/tables.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, tables_markdown()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == tables_markdown(), "stale: rerun with UPDATE_DOCS=1");
}
