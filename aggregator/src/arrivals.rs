//! Reads a stream's messages. The gRPC library would gather a large one for every stream at once, and keep a buffer
//! of that size for as long as the stream lasts.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use gputrace_proto::{MAX_MESSAGE_BYTES, PushRequest};
use http_body::Body as _;
use prost::Message;
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::NamedService;
use tonic::{Extensions, Status};

use crate::room::Pool;

/// Every stream may hold this much at once.
const SMALL_BYTES: usize = 4 << 10;
/// Whether it is compressed, and the length in big-endian order.
const PREFIX_BYTES: usize = 5;

/// Takes each request's body past the library, as an extension.
#[derive(Clone)]
pub struct Unread<S>(pub S);

type Parcel = Arc<Mutex<Body>>;

impl<S: NamedService> NamedService for Unread<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: Service<http::Request<Body>>> Service<http::Request<Body>> for Unread<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> S::Future {
        let parcel: Parcel = Arc::new(Mutex::new(std::mem::take(request.body_mut())));
        request.extensions_mut().insert(parcel);
        self.0.call(request)
    }
}

#[derive(Default)]
pub struct Arrivals {
    body: Body,
    /// The rest of the last frame.
    unread: Bytes,
    /// For the last message, if it was large.
    room: Option<OwnedSemaphorePermit>,
}

fn invalid(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("not a valid request: {cause}"))
}

impl Arrivals {
    pub fn of(extensions: &Extensions) -> Self {
        let body =
            extensions.get::<Parcel>().and_then(|parcel| Some(std::mem::take(&mut *parcel.lock().ok()?)));
        Self { body: body.unwrap_or_default(), ..Self::default() }
    }

    /// A large message waits at its first bytes until `pool` has room, and keeps that until the next is asked for.
    /// A broken connection is an end, and needs no refusal. It cannot go on once cancelled.
    pub async fn next(&mut self, pool: &Pool) -> Result<Option<PushRequest>, Status> {
        self.room = None;
        let Some(prefix) = self.read(PREFIX_BYTES).await else { return Ok(None) };
        let size = match prefix[..] {
            [] => return Ok(None),
            [0, a, b, c, d] => u32::from_be_bytes([a, b, c, d]) as usize,
            _ => return Err(invalid("it does not begin as an uncompressed gRPC message")),
        };
        if size > MAX_MESSAGE_BYTES {
            return Err(Status::resource_exhausted(format!("a message is over {MAX_MESSAGE_BYTES} bytes")));
        }
        if size >= SMALL_BYTES {
            self.room = Some(pool.clone().take(size).await?);
        }
        match self.read(size).await {
            Some(message) if message.len() < size => Err(invalid("it is cut short")),
            message => {
                message.map(|message| PushRequest::decode(Bytes::from(message))).transpose().map_err(invalid)
            }
        }
    }

    /// Fewer bytes at the stream's end, and `None` if it broke.
    async fn read(&mut self, count: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        while bytes.len() < count {
            if self.unread.is_empty() {
                let Some(frame) = poll_fn(|context| Pin::new(&mut self.body).poll_frame(context)).await
                else {
                    break;
                };
                self.unread = frame.ok()?.into_data().unwrap_or_default();
            }
            let taken = self.unread.len().min(count - bytes.len());
            bytes.extend_from_slice(&self.unread.copy_to_bytes(taken));
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use gputrace_proto::Sender;
    use http_body::Frame;

    use super::*;
    use crate::room::Room;

    struct Frames(std::vec::IntoIter<Bytes>);

    impl http_body::Body for Frames {
        type Data = Bytes;
        type Error = Status;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
            Poll::Ready(self.0.next().map(|bytes| Ok(Frame::data(bytes))))
        }
    }

    fn framed(size: usize) -> Vec<u8> {
        let sender = Some(Sender { host: "h".repeat(size), ..Sender::default() });
        let message = PushRequest { sender, ..PushRequest::default() }.encode_to_vec();
        [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()
    }

    /// Each message's size and whether it held room, and the refusal.
    async fn read_all(bytes: &[u8], cut: usize) -> (Vec<(usize, bool)>, Option<String>) {
        let frames = Frames(Vec::from_iter(bytes.chunks(cut).map(Bytes::copy_from_slice)).into_iter());
        let mut arrivals = Arrivals { body: Body::new(frames), ..Arrivals::default() };
        // It has room for one large message.
        let (pool, mut read) = (Room::new(400_000, 1, Default::default()).arriving, Vec::new());
        loop {
            match arrivals.next(&pool).await {
                Ok(Some(request)) => read.push((request.sender.unwrap().host.len(), arrivals.room.is_some())),
                end => return (read, end.err().map(|status| status.message().into())),
            }
        }
    }

    #[tokio::test]
    async fn messages_are_whole_however_the_bytes_are_cut() {
        let expected = vec![(3, false), (70_000, true), (0, false), (90_000, true), (80_000, true)];
        let bytes = Vec::from_iter(expected.iter().flat_map(|&(size, _)| framed(size)));
        for cut in [1, 2, 7, 16_384, usize::MAX] {
            assert_eq!(read_all(&bytes, cut).await, (expected.clone(), None));
        }
    }

    #[tokio::test]
    async fn a_bad_message_is_refused_after_those_before_it() {
        let cases: [(&[u8], _); 5] = [
            (&[0, 0], "does not begin"),
            (&[1, 0, 0, 0, 0], "uncompressed"),
            (&[0, 255, 0, 0, 0], "is over"),
            (&[0, 0, 0, 0, 2, 8], "cut short"),
            (&[0, 0, 0, 0, 1, 255], "decode"),
        ];
        for (bad, cause) in cases {
            let (read, refusal) = read_all(&[&framed(3), bad].concat(), 4).await;
            assert_eq!(read, [(3, false)]);
            assert!(refusal.is_some_and(|refusal| refusal.contains(cause)), "{cause}");
        }
    }
}
