//! Owns the terminal's raw mode and alternate screen, and restores both on drop.

use std::io::{self, Read, Write};

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

use crate::process::run_detached;

/// Switches to the alternate screen, hides the cursor and disables line wrapping.
const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const CURSOR_HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";
/// Includes Ctrl-C and Ctrl-D.
const QUIT_KEYS: &[u8] = b"qQ\x03\x04";
/// For a terminal that does not know its size, such as a serial console.
const DEFAULT_HEIGHT: usize = 24;

pub struct Screen {
    original_mode: Termios,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen = Self { original_mode: termios::tcgetattr(io::stdin())? };
        let mut raw_mode = screen.original_mode.clone();
        raw_mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        raw_mode.special_codes[SpecialCodeIndex::VMIN] = 1;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw_mode)?;
        write_stdout(ENTER_ALTERNATE_SCREEN).map(|()| screen)
    }

    /// Displays the output of `render_frame`, which is given the terminal's height in lines.
    pub fn draw_frame(&self, render_frame: impl FnOnce(usize) -> String) -> io::Result<()> {
        let rows = termios::tcgetwinsize(io::stdout())?.ws_row;
        let height = if rows == 0 { DEFAULT_HEIGHT } else { rows.into() };
        let text = render_frame(height);
        let lines = text.lines().take(height).map(|line| format!("{CLEAR_LINE}{line}"));
        write_stdout(&format!("{CURSOR_HOME}{}{CLEAR_BELOW}", lines.collect::<Vec<_>>().join("\n")))
    }

    pub async fn wait_for_quit_key(&self) {
        run_detached(|| {
            io::stdin().lock().bytes().map_while(Result::ok).find(|key| QUIT_KEYS.contains(key));
        })
        .await;
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        write_stdout(LEAVE_ALTERNATE_SCREEN).ok();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original_mode).ok();
    }
}

fn write_stdout(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}
