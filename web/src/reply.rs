//! Bodies as they are kept and sent: compressed once, with a tag that lets a browser keep its copy.

use std::io::{Read, Write};

use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

#[derive(Clone)]
pub struct Body {
    content_type: &'static str,
    gzip: Bytes,
    tag: String,
}

/// A request that gets no answer, and a sentence that says why.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

pub fn hex_digest(parts: &[&[u8]]) -> String {
    let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part)).finalize();
    format!("{digest:x}")
}

impl Body {
    pub fn new(content_type: &'static str, plain: &[u8]) -> Self {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
        let gzip = encoder.write_all(plain).and_then(|()| encoder.finish()).expect("a Vec takes any write");
        Self { content_type, tag: format!("W/\"{}\"", &hex_digest(&[&gzip])[..24]), gzip: gzip.into() }
    }

    pub fn size(&self) -> usize {
        self.gzip.len()
    }

    pub async fn reply(self, request: &HeaderMap) -> Response {
        let lists = |name, wanted: &str| {
            let values = request.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
            values.flat_map(|list| list.split(',')).any(|item| item.trim() == wanted)
        };
        let (is_kept, takes_gzip) =
            (lists(header::IF_NONE_MATCH, &self.tag), lists(header::ACCEPT_ENCODING, "gzip"));
        let headers = [
            (header::CONTENT_TYPE, self.content_type),
            (header::ETAG, &self.tag),
            (header::CACHE_CONTROL, "private, no-cache"),
            (header::VARY, "accept-encoding"),
        ];
        if is_kept {
            return (StatusCode::NOT_MODIFIED, headers).into_response();
        }
        if takes_gzip {
            return (headers, [(header::CONTENT_ENCODING, "gzip")], self.gzip.clone()).into_response();
        }
        let (gzip, mut plain) = (self.gzip.clone(), Vec::new());
        match tokio::task::spawn_blocking(move || {
            GzDecoder::new(&*gzip).read_to_end(&mut plain).map(|_| plain)
        })
        .await
        {
            Ok(Ok(plain)) => (headers, plain).into_response(),
            _ => {
                Refusal(StatusCode::INTERNAL_SERVER_ERROR, "cannot unpack the answer".into()).into_response()
            }
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.0, gputrace_schema::printable(&self.1) + "\n").into_response();
        response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

impl From<gputrace_analysis::Error> for Refusal {
    fn from(error: gputrace_analysis::Error) -> Self {
        let is_absent = matches!(error, gputrace_analysis::Error::NotFound(_));
        Self(
            if is_absent { StatusCode::NOT_FOUND } else { StatusCode::INTERNAL_SERVER_ERROR },
            error.to_string(),
        )
    }
}
