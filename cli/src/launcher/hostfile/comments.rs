//! The comments of a host file: `#` and `//` to the end of the line, and `/* */` across lines.

#[derive(Default)]
pub struct CommentFilter {
    /// Where the block comment that is still open started.
    open_line_number: Option<usize>,
}

impl CommentFilter {
    /// Returns the next line with a space in place of each comment.
    pub fn remove_comments(&mut self, mut line: &str, line_number: usize) -> String {
        let mut text = String::new();
        loop {
            if self.open_line_number.is_some() {
                let Some((_comment, remainder)) = line.split_once("*/") else { return text };
                (line, self.open_line_number) = (remainder, None);
            }
            let is_comment_start = |index: &usize| {
                ["#", "//", "/*"].iter().any(|start| line[*index..].starts_with(start))
            };
            let start =
                line.match_indices(['#', '/']).map(|(index, _)| index).find(is_comment_start);
            let (content, comment) = line.split_at(start.unwrap_or(line.len()));
            text.extend([content, " "]);
            let Some(remainder) = comment.strip_prefix("/*") else { return text };
            (line, self.open_line_number) = (remainder, Some(line_number));
        }
    }

    pub fn get_open_line_number(&self) -> Option<usize> {
        self.open_line_number
    }
}
