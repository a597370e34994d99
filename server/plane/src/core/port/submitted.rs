//! The locations of an endpoint's unacknowledged messages in its send pool.
//!
//! Each flow's messages are a linked list in one arena per port. So a message costs no
//! allocation, and an idle flow holds no memory.

use trunkline_proto::Malformed;
use trunkline_proto::limits::MAX_SUBMITTED;

const NULL_INDEX: u16 = u16::MAX;

/// One submitted message.
#[derive(Clone, Copy)]
pub(crate) struct SubmittedMessage {
    pub offset: u32,
    pub len: u16,
    next: u16,
}

/// One flow's messages, oldest first.
#[derive(Clone, Copy)]
pub(crate) struct MessageList {
    first: u16,
    first_unsent: u16,
    last: u16,
}

impl MessageList {
    pub const EMPTY: Self = Self { first: NULL_INDEX, first_unsent: NULL_INDEX, last: NULL_INDEX };

    pub fn is_empty(&self) -> bool {
        self.first == NULL_INDEX
    }

    #[inline]
    pub fn has_unsent_messages(&self) -> bool {
        self.first_unsent != NULL_INDEX
    }

    /// Marks every message as unsent.
    pub fn rewind(&mut self) {
        self.first_unsent = self.first;
    }
}

/// The arena of one port.
pub(crate) struct SubmittedMessages {
    messages: Vec<SubmittedMessage>,
    first_free: u16,
    count: usize,
}

impl SubmittedMessages {
    pub fn new() -> Self {
        Self { messages: Vec::new(), first_free: NULL_INDEX, count: 0 }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn memory_bytes(&self) -> usize {
        self.messages.capacity() * size_of::<SubmittedMessage>()
    }

    #[inline]
    pub fn push(&mut self, list: &mut MessageList, offset: u32, len: u16) -> Result<(), Malformed> {
        if self.count == MAX_SUBMITTED {
            return Err(Malformed::new("the number of unacknowledged messages", self.count + 1));
        }
        self.count += 1;
        let message = SubmittedMessage { offset, len, next: NULL_INDEX };
        let mut index = self.first_free;
        if let Some(free_entry) = self.messages.get_mut(usize::from(index)) {
            self.first_free = std::mem::replace(free_entry, message).next;
        } else {
            index = self.messages.len() as u16;
            self.messages.push(message);
        }
        if list.is_empty() {
            list.first = index;
        } else {
            self.messages[usize::from(list.last)].next = index;
        }
        if !list.has_unsent_messages() {
            list.first_unsent = index;
        }
        list.last = index;
        Ok(())
    }

    #[inline]
    pub fn get_first_unsent_message(&self, list: &MessageList) -> Option<SubmittedMessage> {
        self.messages.get(usize::from(list.first_unsent)).copied()
    }

    /// Marks `message`, the result of `get_first_unsent_message`, as sent.
    #[inline]
    pub fn mark_sent(list: &mut MessageList, message: SubmittedMessage) {
        list.first_unsent = message.next;
    }

    /// Frees the oldest message, which must have been sent, and returns its length.
    #[inline]
    pub fn pop(&mut self, list: &mut MessageList) -> u16 {
        let index = list.first;
        let message = &mut self.messages[usize::from(index)];
        list.first = std::mem::replace(&mut message.next, self.first_free);
        self.first_free = index;
        self.count -= 1;
        message.len
    }

    /// Frees every message of `list`.
    pub fn free_list(&mut self, mut list: MessageList) {
        while !list.is_empty() {
            self.pop(&mut list);
        }
    }
}
