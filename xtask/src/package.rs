//! The Debian package.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    debian,
    shell::{Run, cargo, root, target_dir},
};

/// Files and folders of the checkout, and the folder that each goes into.
const CONTENTS: &[(&str, &str)] = &[
    ("packaging/shaper.toml", "etc/shaper"),
    ("packaging/systemd/.", "lib/systemd/system"),
    ("packaging/monitoring/.", "usr/share/shaper"),
    ("packaging/debian/.", "DEBIAN"),
    ("README.md", "usr/share/doc/shaper"),
    ("CHANGELOG.md", "usr/share/doc/shaper"),
    ("docs", "usr/share/doc/shaper"),
];

const COMPLETIONS: &[(&str, &str)] = &[
    ("bash", "usr/share/bash-completion/completions/shaper"),
    ("fish", "usr/share/fish/vendor_completions.d/shaper.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_shaper"),
];

fn output_dir() -> PathBuf {
    target_dir().join("package")
}

/// Builds the .deb, and prints where it is.
pub fn run() -> Result<()> {
    debian::install(&[("dpkg-deb", "dpkg"), ("dpkg-shlibdeps", "dpkg-dev")])?;
    cargo().args(["build", "--release", "--locked", "--package=shaper-user"]).run()?;
    let work = tempfile::tempdir()?;
    let tree = work.path().join("debian/shaper");
    lay_out(&tree)?;
    describe(work.path(), &tree)?;
    // The package's modes must not depend on the umask of whoever builds it.
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&tree).run()?;

    let output = output_dir();
    if output.exists() {
        fs::remove_dir_all(&output)?;
    }
    fs::create_dir_all(&output)?;
    Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).arg(&tree).arg(&output).run()
}

fn lay_out(tree: &Path) -> Result<()> {
    let write = |path: &str, contents: &[u8]| {
        let path = tree.join(path);
        fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, contents))
    };
    for (source, folder) in CONTENTS {
        fs::create_dir_all(tree.join(folder))?;
        Command::new("cp").arg("-R").arg(root().join(source)).arg(tree.join(folder)).run()?;
    }
    let binary = tree.join("usr/bin/shaper");
    write("usr/bin/shaper", &fs::read(target_dir().join("release/shaper"))?)?;
    for program in ["usr/bin/shaper", "DEBIAN/postinst", "DEBIAN/prerm", "DEBIAN/postrm"] {
        fs::set_permissions(tree.join(program), PermissionsExt::from_mode(0o755))?;
    }
    for (shell, path) in COMPLETIONS {
        let script = Command::new(&binary).args(["completions", shell]).read()?;
        write(path, format!("{script}\n").as_bytes())?;
    }
    let pages = tree.join("usr/share/man/man1");
    Command::new(&binary).arg("manpages").arg(&pages).run()?;
    Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(&pages).run()?;

    let notice = "shaper is under the MIT licence or /usr/share/common-licenses/Apache-2.0, at your\n\
                  choice, and its eBPF program under MIT or /usr/share/common-licenses/GPL-2.\n\n";
    let mit = fs::read_to_string(root().join("LICENSE-MIT"))?;
    Ok(write("usr/share/doc/shaper/copyright", format!("{notice}{mit}").as_bytes())?)
}

/// Fills in the control file.
fn describe(work: &Path, tree: &Path) -> Result<()> {
    // dpkg-shlibdeps insists on running in a source package.
    fs::write(work.join("debian/control"), "")?;
    let binary = tree.join("usr/bin/shaper");
    let libraries =
        Command::new("dpkg-shlibdeps").arg("-O").arg(binary).current_dir(work).read()?;
    let size = Command::new("du").args(["-sk", "--apparent-size", "."]).current_dir(tree).read()?;
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let path = tree.join("DEBIAN/control");
    let control = fs::read_to_string(&path)?
        .replace("{version}", &env!("CARGO_PKG_VERSION").replace('-', "~"))
        .replace("{architecture}", &architecture)
        .replace("{size}", size.split_whitespace().next().context("du printed nothing")?)
        .replace("{libraries}", libraries.trim_start_matches("shlibs:Depends="));
    Ok(fs::write(path, control)?)
}

/// Makes what the `package::` tests run: the .deb, and beside it what `cargo install --git` gives.
/// They run as root and so cannot build these themselves.
pub fn build_for_tests() -> Result<()> {
    run()?;
    // A repository of its own, so that the working tree is tested and not the last commit.
    let repository = output_dir().join("source.git");
    Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository).run()?;
    for step in [&["add", "--all"][..], &["commit", "--quiet", "--no-verify", "--message=test"]] {
        Command::new("git")
            .args(["-c", "user.name=test", "-c", "user.email=test@localhost"])
            .args(["-c", "commit.gpgsign=false", "--work-tree=.", "--git-dir"])
            .arg(&repository)
            .args(step)
            .current_dir(root())
            .run()?;
    }
    cargo()
        .args(["install", "--quiet", "--locked", "shaper-user", "--git"])
        .arg(format!("file://{}", repository.display()))
        .arg("--root")
        .arg(output_dir().join("installed"))
        // The dependencies of the package's build serve again.
        .arg("--target-dir")
        .arg(target_dir())
        .run()
}
