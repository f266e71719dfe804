//! What is declared about a setting, and the macro that turns the declarations into code.

use super::Settings;
use super::table::{NETNS, SETTINGS};
use super::values::Input;

/// When a setting can be changed. Each level includes the ways of the levels before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mutability {
    /// It is chosen when the link is added, because a change would need another device.
    Fixed,
    /// `link restart` can change it.
    Restart,
    /// `link set` and `link reload` can change it while the daemon runs.
    Live,
}

/// The description of one setting.
pub struct Setting {
    /// Its name, on the command line, in the config file and in JSON.
    pub name: &'static str,
    /// The form of its value, with `|` between alternatives. A word in lower case is a keyword, which
    /// the shell completes. `FILE` marks a path, which is made absolute before the daemon gets it.
    pub syntax: &'static str,
    /// When it can be changed.
    pub mutability: Mutability,
    /// Whether it may be given several times.
    pub is_list: bool,
    /// A sentence or two for `ibtun help`.
    pub help: &'static str,
    /// Further sentences for the man page and the manual.
    pub details: &'static str,
    /// The default in words. If this is empty, the field's default value is shown.
    pub default_text: &'static str,
    /// A value for the example config file, for a setting that has no default value.
    pub example: &'static str,
    /// The page under `docs/` that explains more.
    pub see: &'static str,
    /// Parses a word into the setting's field. The error says what would have been valid.
    pub(super) assign: fn(&mut Settings, Input<'_>) -> Result<(), String>,
    /// Whether two sets of settings have different values in the setting's field.
    pub(super) differs: fn(&Settings, &Settings) -> bool,
}

impl Setting {
    /// The values of the keys that a declaration leaves out.
    pub(super) const BLANK: Self = Self {
        name: "",
        syntax: "",
        mutability: Mutability::Fixed,
        is_list: false,
        help: "",
        details: "",
        default_text: "",
        example: "",
        see: "",
        assign: |_, _| Ok(()),
        differs: |_, _| false,
    };

    /// The description of each field of [`Settings`].
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SETTINGS.iter()
    }

    /// Everything that the documentation lists as a setting, which includes `netns`.
    pub fn documented() -> impl Iterator<Item = &'static Self> {
        Self::all().chain([&NETNS])
    }

    /// Finds a setting by its name.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|setting| setting.name == name)
    }

    /// Whether its value is the path of a file.
    pub fn is_file(&self) -> bool {
        self.syntax == "FILE"
    }

    /// Its default, as the documentation shows it.
    pub fn describe_default(&self) -> String {
        if !self.default_text.is_empty() {
            return self.default_text.into();
        }
        match Settings::default().values_of(self).first() {
            Some(value) => format!("`{value}`"),
            None => "none".into(),
        }
    }
}

/// Defines the struct `Settings`, its `Default`, and the table `SETTINGS`. The file `table.rs` describes
/// the form of a declaration.
macro_rules! settings {
    (@is_list list) => { true };
    (@is_list $other:ident) => { false };
    ($(
        $(#[doc = $help:literal])+
        $name:literal => $field:ident: $type:ty = $default:expr, {
            parse: $method:ident($($argument:expr)?),
            syntax: $syntax:expr,
            mutability: $mutability:expr,
            $($key:ident: $value:expr,)*
        }
    )*) => {
        /// The settings of a link. Each value has been checked on its own.
        // `remote` makes the derived code inherent functions, which the traits in `json.rs` call.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields, remote = "Self")]
        #[allow(clippy::struct_excessive_bools, reason = "each is an independent setting")]
        #[allow(clippy::doc_markdown, reason = "the doc comments are help text")]
        pub struct Settings {
            $(
                $(#[doc = $help])+
                #[serde(rename = $name)]
                pub $field: $type,
            )*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        #[allow(clippy::needless_update, reason = "a setting may give every optional field")]
        pub(super) static SETTINGS: &[Setting] = &[$(
            Setting {
                name: $name,
                syntax: $syntax,
                mutability: $mutability,
                is_list: settings!(@is_list $method),
                help: concat!($($help),+).trim_ascii(),
                assign: |settings, input| Input::$method(input, &mut settings.$field $(, $argument)?),
                differs: |one, other| one.$field != other.$field,
                $($key: $value,)*
                ..Setting::BLANK
            },
        )*];
    };
}

pub(super) use settings;
