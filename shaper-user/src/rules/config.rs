//! A rule file once it is read: which rules go on which interface.

use glob::Pattern;

use super::{Invalid, Key, Limits, Rule, Settings, quoted, text};
use crate::refuse;

#[derive(Clone, Debug)]
pub struct Config {
    pub sections: Vec<Section>,
}

/// One `[[interface]]`, or the rules of a file that names no interface.
#[derive(Clone, Debug)]
pub struct Section {
    /// A name or a pattern.
    pub name: Option<Pattern>,
    /// The keys of the interface that were given.
    pub settings: Settings,
    pub rules: Vec<Rule>,
}

impl Section {
    pub fn covers(&self, interface: &str) -> bool {
        self.name.as_ref().is_none_or(|pattern| pattern.matches(interface))
    }

    /// Whether the section names this very interface, and not by a pattern.
    fn names(&self, interface: &str) -> bool {
        self.name.as_ref().is_some_and(|name| name.as_str() == Pattern::escape(interface))
    }

    pub fn label(&self) -> &str {
        self.name.as_ref().map_or("any interface", Pattern::as_str)
    }
}

pub(super) fn pattern(name: &str) -> Result<Pattern, Invalid> {
    text::check_name(name, 128)?;
    if name.contains(|c: char| c.is_whitespace() || c == '/' || c == ':') {
        refuse!("{} cannot name an interface; give each its own [[interface]]", quoted(name));
    } else if name.len() > 15 && Pattern::escape(name) == name {
        refuse!("{} is longer than an interface's name can be (15 bytes)", quoted(name));
    }
    Pattern::new(name).map_err(|error| Invalid(format!("{}: {}", quoted(name), error.msg)))
}

impl Config {
    pub fn covers(&self, interface: &str) -> bool {
        self.sections.iter().any(|section| section.covers(interface))
    }

    /// The same, with each name that is not a pattern replaced by what `rename` knows it as.
    pub fn with_names(&self, mut rename: impl FnMut(&str) -> Option<String>) -> Self {
        let mut sections = self.sections.clone();
        for name in sections.iter_mut().filter_map(|section| section.name.as_mut()) {
            let renamed = Some(name.as_str())
                .filter(|name| Pattern::escape(name) == *name)
                .and_then(&mut rename);
            if let Some(Ok(renamed)) = renamed.map(|name| Pattern::new(&Pattern::escape(&name))) {
                *name = renamed;
            }
        }
        Self { sections }
    }

    /// Whether the file leaves it to the command to name the interface.
    pub fn is_nameless(&self) -> bool {
        self.sections.iter().any(|section| section.name.is_none())
    }

    /// The rules and keys for an interface, from every section that covers it. A section with the
    /// interface's own name overrides the rules and keys of the same name in a pattern's.
    pub fn for_interface(&self, interface: &str) -> Result<(Settings, Vec<Rule>), Invalid> {
        let covering = self.sections.iter().filter(|section| section.covers(interface));
        let (own, patterns): (Vec<_>, Vec<_>) = covering.partition(|s| s.names(interface));
        let (mut settings, mut rules) = (Settings::default(), Vec::<Rule>::new());
        for section in patterns {
            for key in [Key::MaxFlows, Key::Hook] {
                if let (Some(a), Some(b)) = (settings.text(key), section.settings.text(key))
                    && a != b
                {
                    refuse!("{} matches two patterns that differ in `{key}`", quoted(interface));
                }
            }
            settings.overlay(&section.settings);
            rules.extend_from_slice(&section.rules);
        }
        for section in own {
            settings.overlay(&section.settings);
            rules.retain(|rule| section.rules.iter().all(|own| own.name != rule.name));
            rules.extend_from_slice(&section.rules);
        }
        Ok((settings, rules))
    }

    /// What an interface with no other rules would get.
    pub fn limits(&self, interface: &str) -> Result<Limits, Invalid> {
        let (settings, rules) = self.for_interface(interface)?;
        let mut limits = Limits { rules, ..Limits::default() };
        settings.tune(&mut limits)?;
        limits.validate()?;
        Ok(limits)
    }
}
