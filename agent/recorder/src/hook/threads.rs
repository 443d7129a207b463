//! The agent's own threads: they take no signal, and they do not keep a finished program alive.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::process::{Life, life};

/// Fixed, since the default follows `ulimit -s`. The program's thread-local storage comes out of it.
pub const STACK_BYTES: usize = 4 << 20;

type Work = (&'static CStr, Box<dyn FnOnce() + Send>);

/// By `pthread_create` itself: `std::thread` takes the loader's lock on the new thread, and the first
/// event may come from a constructor, while the application holds that lock.
pub fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let work: *mut Work = Box::into_raw(Box::new((name, Box::new(work))));
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is initialised by the first call that takes it. `work` passes to the new
    // thread, or is freed here if there is none.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let code = libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), enter, work.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if code != 0 {
            drop(Box::from_raw(work));
            return Err(io::Error::from_raw_os_error(code));
        }
    }
    Ok(())
}

extern "C" fn enter(work: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` passed a boxed `Work`, and the name is a C string.
    let work = unsafe {
        let (name, work) = *Box::from_raw(work.cast::<Work>());
        libc::prctl(libc::PR_SET_NAME, name.as_ptr());
        work
    };
    count_agent_thread();
    let _ = catch_unwind(AssertUnwindSafe(work));
    uncount_agent_thread();
    ptr::null_mut()
}

/// Called on the thread itself, so that the count is never more than the truth.
pub fn count_agent_thread() {
    life().map(|life| life.agent_threads.fetch_add(1, SeqCst));
}

pub fn uncount_agent_thread() {
    life().map(|life| life.agent_threads.fetch_sub(1, SeqCst));
}

/// A key whose `destructor` runs when a thread that has set it ends. Unlike a Rust thread-local's, it
/// is registered without the loader's lock, and it does not run at `exit`.
pub struct ThreadEnd(libc::pthread_key_t);

impl ThreadEnd {
    pub fn new(destructor: unsafe extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: the pointer is valid for the call.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(destructor)) } == 0).then_some(Self(key))
    }

    pub fn arm(&self) {
        // SAFETY: the key exists. The value is only ever compared with null.
        unsafe { libc::pthread_setspecific(self.0, ptr::dangling()) };
    }
}

pub fn notice_main_thread_end() {
    static KEY: OnceLock<Option<ThreadEnd>> = OnceLock::new();
    extern "C" fn ended(_: *mut c_void) {
        // A library that is loaded late is not loaded by the main thread.
        if let Some(life) = life().filter(|_| crate::sys::thread_id() == std::process::id()) {
            life.main_thread_ended.store(true, SeqCst);
            watch_for_last_thread(life);
        }
    }
    KEY.get_or_init(|| ThreadEnd::new(ended)).as_ref().map(ThreadEnd::arm);
}

/// After `pthread_exit` in `main`, a process exits with its last thread, and ours would be that. The
/// watcher shares the program's descriptors, so they stay open for its buffered output.
pub(crate) fn watch_for_last_thread(life: &'static Life) {
    if !life.main_thread_ended.load(SeqCst) || !life.is_running() || life.watching.swap(true, SeqCst) {
        return;
    }
    let _ = spawn(c"gputrace-watch", move || {
        loop {
            let ours = life.agent_threads.load(SeqCst);
            // The folder's links are two, and one a thread, the ended main thread included.
            let Ok(tasks) = std::fs::metadata("/proc/self/task") else { return };
            if tasks.nlink() == 3 + u64::from(ours) && life.agent_threads.load(SeqCst) == ours {
                // SAFETY: no other thread of the program is left to call it too.
                unsafe { libc::exit(0) };
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}
