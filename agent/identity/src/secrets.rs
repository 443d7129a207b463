//! Command lines as they are stored: with anything that looks like a secret masked.

const MASK: &str = "***";
const MAX_COMMAND_CHARS: usize = 2048;
#[rustfmt::skip]
const SECRET_WORDS: &[&str] = &[
    "apikey", "auth", "authorization", "authtoken", "bearer", "credential", "credentials", "key", "keys",
    "pass", "passphrase", "passwd", "password", "pwd", "secret", "sig", "signature", "token",
];
/// These end no ordinary word, so they count even when joined on, as in `--hftoken`.
const SECRET_ENDINGS: &[&str] = &["password", "secret", "token"];
const SCHEMES: &[&str] = &["basic", "bearer", "digest", "token"];
const TOKEN_PREFIXES: &[&str] = &["AKIA", "ASIA", "ghp_", "github_pat_", "glpat-", "hf_", "sk-", "xoxb-"];
const SHORTEST_TOKEN: usize = 20;

/// `--hf-token` and `WANDB_API_KEY` name secrets; `--max-tokens` and `--tokenizer` do not.
fn names_secret(name: &str) -> bool {
    let name = name.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
    let last = name.rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
    let is_camel_tail = |word: &str| {
        let tail = last.get(last.len().saturating_sub(word.len())..).unwrap_or_default();
        tail.eq_ignore_ascii_case(word) && (tail.len() == last.len() || tail.starts_with(char::is_uppercase))
    };
    SECRET_WORDS.iter().any(|word| is_camel_tail(word))
        || SECRET_ENDINGS.iter().any(|word| last.ends_with(word))
}

fn mask_word(word: &str) -> String {
    let mut word = word.to_owned();
    if let Some(start) = word.find("://").map(|at| at + 3)
        && let Some(length) = word[start..].rfind('@')
    {
        word.replace_range(start..start + length, MASK);
    }
    let starts = std::iter::once(0).chain(word.match_indices(['=', ':', '"', '\'']).map(|(at, _)| at + 1));
    let secret = starts.into_iter().find(|&at| {
        let (before, rest) = word.split_at(at);
        let is_token = rest.len() >= SHORTEST_TOKEN
            && TOKEN_PREFIXES.iter().any(|prefix| rest.starts_with(prefix))
            && !rest.contains(['/', '.']);
        is_token || (before.ends_with(['=', ':']) && !rest.is_empty() && names_secret(before))
    });
    secret.map_or(word.clone(), |at| format!("{}{MASK}", &word[..at]))
}

fn expects_secret(word: &str) -> bool {
    let introduces =
        word.starts_with('-') || word.ends_with([':', '=']) || word.eq_ignore_ascii_case("bearer");
    introduces && !word.trim_end_matches('=').contains('=') && names_secret(word)
}

pub fn masked_command(argv: &[String]) -> String {
    let mut words = Vec::new();
    // A flag's values run up to the next flag or a script, and any of them may be a secret.
    let mut in_secret_flag = false;
    for argument in argv {
        if in_secret_flag && !argument.starts_with("--") {
            in_secret_flag = !argument.ends_with(".py");
            words.push(if in_secret_flag { MASK.into() } else { argument.clone() });
            continue;
        }
        // One argument may hold a whole command, as with `sh -c`.
        let (mut hide_next, mut previous) = (false, "");
        for word in argument.split_whitespace().filter(|word| word.len() <= MAX_COMMAND_CHARS) {
            let is_hidden = hide_next && !word.starts_with("--");
            words.push(if is_hidden { MASK.into() } else { mask_word(word) });
            hide_next = expects_secret(word)
                || (is_hidden && SCHEMES.iter().any(|scheme| word.eq_ignore_ascii_case(scheme)))
                || (["=", ":"].contains(&word) && names_secret(previous));
            previous = word;
        }
        in_secret_flag = hide_next;
    }
    words.join(" ").chars().take(MAX_COMMAND_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(argv: &[&str]) -> String {
        masked_command(&argv.iter().map(|&argument| argument.into()).collect::<Vec<_>>())
    }

    #[test]
    fn secrets_are_masked_in_every_form() {
        for argv in [
            &["serve", "--api-key", "s3cr3t"][..],
            &["serve", "--password", "two s3cr3t words"],
            &["serve", "--hf_token=s3cr3t"],
            &["serve", "--api-keys", "first", "s3cr3t"],
            &["serve", "--hftoken", "s3cr3t"],
            &["curl", "-H", "Authorization: Basic s3cr3t"],
            &["python", "-c", "token = 's3cr3t'"],
            &["serve", "--accessToken=s3cr3t"],
            &["env", "AWS_SECRET_ACCESS_KEY=s3cr3t"],
            &["train", "logger.wandb.key=s3cr3t"],
            &["train", "postgres://me:s3cr3t@db/x"],
            &["train", "https://bucket/x?a=1&sig=s3cr3t"],
            &["train", "hf_s3cr3tAAAAAAAAAAAAAAAAAAA"],
            &["train", "--config", r#"{"token": "s3cr3t"}"#],
            &["train", "--config", r#"{"token":"s3cr3t"}"#],
            &["sh", "-c", "curl -H 'Authorization: Bearer s3cr3t' --token s3cr3t"],
        ] {
            let command = masked(argv);
            assert!(!command.contains("s3cr3t") && command.contains(MASK), "{command}");
        }
    }

    #[test]
    fn ordinary_arguments_are_kept() {
        let argv =
            ["python", "hf_finetune_a_large_model.py", "--max-tokens", "5", "--tokenizer=x", "--monkey", "é"];
        assert_eq!(masked(&argv), argv.join(" "));
    }
}
