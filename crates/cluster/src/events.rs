//! Kubernetes Events, posted in the background and never faster than a set pace.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tokio::sync::mpsc;

use crate::{ApiError, Facts};

/// A queue of Events. They are hints for people, so one that does not fit is dropped.
#[derive(Clone, Debug)]
pub struct Events(mpsc::Sender<(ObjectReference, Event)>);

impl Events {
    /// Two for each pod of a full node.
    const QUEUE: usize = 512;
    /// The API server's limit.
    const MAX_NOTE_BYTES: usize = 1024;

    /// Starts the task that posts them, with at least `pause` between two.
    pub fn start(client: Client, controller: &str, instance: &str, pause: Duration) -> Self {
        let reporter = Reporter {
            controller: controller.to_owned(),
            instance: Some(instance[..instance.floor_char_boundary(128)].to_owned()),
        };
        let recorder = Recorder::new(client, reporter);
        let (sender, mut queue) = mpsc::channel(Self::QUEUE);
        tokio::spawn(async move {
            while let Some((object, event)) = queue.recv().await {
                let posting = recorder.publish(&event, &object);
                if let Ok(Err(error)) = tokio::time::timeout(Facts::READ_TIMEOUT, posting).await {
                    tracing::warn!("{}", ApiError::from_kube("post an Event", &error));
                }
                tokio::time::sleep(pause).await;
            }
        });
        Self(sender)
    }

    /// Queues a Warning. Returns whether it fitted.
    pub fn warn(&self, object: ObjectReference, reason: &str, note: &str) -> bool {
        self.post(EventType::Warning, object, reason, note)
    }

    /// Queues a Normal Event. Returns whether it fitted.
    pub fn inform(&self, object: ObjectReference, reason: &str, note: &str) -> bool {
        self.post(EventType::Normal, object, reason, note)
    }

    fn post(&self, type_: EventType, object: ObjectReference, reason: &str, note: &str) -> bool {
        let event = Event {
            type_,
            reason: reason.to_owned(),
            note: Some(note[..note.floor_char_boundary(Self::MAX_NOTE_BYTES)].to_owned()),
            action: "ProvideCredentials".to_owned(),
            secondary: None,
        };
        self.0.try_send((object, event)).is_ok()
    }
}

/// What an Event about a pod points at.
pub fn pod_reference(namespace: &str, name: &str, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Pod".to_owned()),
        namespace: Some(namespace.to_owned()),
        name: Some(name.to_owned()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    }
}
