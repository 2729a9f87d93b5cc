use std::fs;

use futures_util::stream;
use tower_belay_agent::Batch;
use tower_belay_agent::batch::TextFile;

use crate::*;

#[tokio::test]
async fn a_folder_gives_its_own_text_files_and_a_bad_one_fails_alone() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("b.txt", b"\xff\xfeo\0k\0");
    write("a.txt", b"\xef\xbb\xbfclear\x1b[2J\nthe screen");
    write("c.txt", b"caf\xe9");
    write("d.txt", &vec![b'x'; (8 << 20) + 1]);
    [".hidden", "night.db", "night.db-wal"].into_iter().for_each(|name| write(name, b"x"));
    fs::create_dir(folder.path().join("inner")).unwrap();

    let files = TextFile::in_folder(&folder, Some(&folder.path().join("night.db"))).unwrap();
    let read = async |file: TextFile| file.read().map(Outcome::from);
    let report = Batch::new(Effect::Repeatable).run(stream::iter(files), read).await.unwrap();
    let printed: Vec<_> = report.items.iter().map(ToString::to_string).collect();
    assert_eq!(printed.len(), 4);
    assert!(printed[0].ends_with("\n  clear [2J the screen"), "{printed:?}");
    assert!(printed[1].starts_with("b.txt: succeeded") && printed[1].ends_with("\n  ok"));
    assert!(printed[2].contains("not UTF-8") && printed[3].contains("8 MiB"), "{printed:?}");
}

#[test]
fn a_file_is_the_same_input_until_its_text_changes() {
    let input = |text: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.txt"), text).unwrap();
        json!(TextFile::in_folder(&folder, None).unwrap())
    };
    assert_eq!(input("one"), input("\u{feff}one"));
    assert_ne!(input("one"), input("two"));
}
