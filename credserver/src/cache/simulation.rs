//! Days in the life of a node, from a seed: pods come and go, associations are edited and
//! revoked, tokens are renewed, and STS slows, fails and denies.

use fastrand::Rng;
use futures::future::join_all;
use podcred_sts::Credentials;
use secrecy::ExposeSecret;
use tokio::time::sleep;

use super::tests::{Fixture, grant, minutes};
use super::*;
use crate::pod::example;

const DAY: Duration = Duration::from_hours(24);
const DAYS: u32 = 3;
const STEP: Duration = Duration::from_secs(20);
const ACCOUNTS: usize = 4;
const PODS: usize = 12;

struct World {
    fixture: Fixture,
    rng: Rng,
    grants: Vec<Arc<Grant>>,
    tenants: Vec<Tenant>,
    started_pods: usize,
    /// The most STS calls that what has happened so far can justify.
    allowed_calls: f64,
}

struct Tenant {
    pod: Arc<Pod>,
    account: usize,
    /// Until when the cache surely holds something for it.
    covered_until: Timestamp,
}

#[tokio::test(start_paused = true)]
async fn no_pod_gets_anothers_credentials_or_dead_ones() {
    for seed in 0..3 {
        let mut world = World::new(seed);
        let (served, refused) = world.live(DAYS * DAY).await;
        let (calls, allowed) = (world.fixture.calls() as f64, world.allowed_calls);
        assert!(
            calls <= allowed,
            "seed {seed}: {calls} calls, {allowed} allowed"
        );
        assert!(
            served > 10_000 && refused > 100,
            "seed {seed}: {served} served, {refused} refused"
        );
    }
}

/// Otherwise a failure above could not be repeated.
#[tokio::test(start_paused = true)]
async fn a_seed_decides_every_call() {
    let mut histories = Vec::new();
    for _ in 0..2 {
        let mut world = World::new(0);
        world.live(DAY).await;
        histories.push(world.fixture.sts.calls.lock().unwrap().clone());
    }
    assert!(histories[0].len() > 100);
    assert!(histories[0] == histories[1]);
}

impl World {
    fn new(seed: u64) -> Self {
        // The cache's own jitter comes from this thread's generator.
        fastrand::seed(seed);
        let mut world = Self {
            fixture: Fixture::new(),
            rng: Rng::with_seed(seed),
            grants: (0..ACCOUNTS)
                .map(|account| grant(&format!("role-{account}")))
                .collect(),
            tenants: Vec::new(),
            started_pods: 0,
            allowed_calls: 0.0,
        };
        world.tenants = (0..PODS).map(|_| world.start_pod()).collect();
        world
    }

    /// Returns how many fetches were served, and how many refused.
    async fn live(&mut self, time: Duration) -> (usize, usize) {
        let (mut served, mut refused) = (0, 0);
        for _ in 0..time.as_secs() / STEP.as_secs() {
            self.change();
            self.review();
            for worked in self.fetch_some().await {
                *(if worked { &mut served } else { &mut refused }) += 1;
            }
            sleep(STEP).await;
        }
        (served, refused)
    }

    fn start_pod(&mut self) -> Tenant {
        self.started_pods += 1;
        self.allowed_calls += 1.0;
        let pod = self.with_new_token(&format!("pod-{}", self.started_pods));
        Tenant {
            pod,
            account: self.rng.usize(..ACCOUNTS),
            covered_until: Timestamp::MIN,
        }
    }

    fn with_new_token(&mut self, uid: &str) -> Arc<Pod> {
        self.allowed_calls += 1.0;
        let life = minutes(self.rng.u64(180..1440));
        Arc::new(Pod {
            token_expires_at: self.fixture.wall.truth() + life,
            ..example(uid)
        })
    }

    fn change(&mut self) {
        let now = self.fixture.wall.truth();
        let (tenant, account) = (self.rng.usize(..PODS), self.rng.usize(..ACCOUNTS));
        match self.rng.u32(..1000) {
            0..20 => self.tenants[tenant] = self.start_pod(),
            20..23 => {
                let duration = ["1h", "2h", "12h"][self.rng.usize(..3)].parse().unwrap();
                let role = grant(&format!("role-{}", self.rng.u32(..))).role.clone();
                self.edit(
                    account,
                    Grant {
                        role,
                        duration,
                        ..Grant::clone(&self.grants[account])
                    },
                );
            }
            23..25 => self.edit(
                account,
                Grant {
                    revoked_at: Some(now),
                    ..Grant::clone(&self.grants[account])
                },
            ),
            25..27 => *self.fixture.sts.failure.lock().unwrap() = Some(Failure::Outage),
            27 => *self.fixture.sts.failure.lock().unwrap() = Some(Failure::Denied),
            28..45 => *self.fixture.sts.failure.lock().unwrap() = None,
            45..55 => {
                *self.fixture.sts.latency.lock().unwrap() =
                    Duration::from_millis(self.rng.u64(1..9000))
            }
            _ => {}
        }
        for at in 0..PODS {
            if self.tenants[at].pod.token_expires_at < now + minutes(1) {
                let uid = self.tenants[at].pod.uid.clone();
                self.tenants[at].pod = self.with_new_token(&uid);
            }
        }

        // The bound: a refresh each 27 minutes for each pod, or one each minute in an outage.
        let failure = *self.fixture.sts.failure.lock().unwrap();
        let gap = if failure == Some(Failure::Outage) {
            minutes(1)
        } else {
            minutes(27)
        };
        self.allowed_calls += PODS as f64 * STEP.div_duration_f64(gap);
        if failure == Some(Failure::Denied) {
            self.tenants
                .iter_mut()
                .for_each(|tenant| tenant.covered_until = Timestamp::MIN);
        }
    }

    fn edit(&mut self, account: usize, grant: Grant) {
        self.grants[account] = Arc::new(grant);
        for tenant in self
            .tenants
            .iter_mut()
            .filter(|tenant| tenant.account == account)
        {
            tenant.covered_until = Timestamp::MIN;
            self.allowed_calls += 1.0;
        }
    }

    fn review(&self) {
        self.fixture.cache.review(|pod| {
            let tenant = self.tenants.iter().find(|tenant| tenant.pod.uid == pod.uid);
            let grant = tenant.map(|tenant| self.grants[tenant.account].clone());
            Some(grant.ok_or_else(|| Denial::new(Code::PodNotFound, "gone")))
        });
        assert!(self.fixture.cache.slots().len() <= PODS);
    }

    /// Returns whether each fetch was served.
    async fn fetch_some(&mut self) -> Vec<bool> {
        let asking: Vec<usize> = (0..self.rng.usize(..4))
            .map(|_| self.rng.usize(..PODS))
            .collect();
        // Each answer is judged as of its own arrival, not that of the slowest beside it.
        let fetches = asking.iter().map(async |&at| {
            let tenant = &self.tenants[at];
            let grant = &self.grants[tenant.account];
            let answer = self.fixture.fetch(&tenant.pod, grant).await;
            (answer, self.fixture.wall.truth())
        });
        let answers = join_all(fetches).await;
        asking
            .into_iter()
            .zip(answers)
            .map(|(at, (answer, now))| self.check(at, answer, now))
            .collect()
    }

    fn check(&mut self, at: usize, answer: Result<Credentials, Code>, now: Timestamp) -> bool {
        let tenant = &mut self.tenants[at];
        let failure = *self.fixture.sts.failure.lock().unwrap();
        let Ok(credentials) = answer else {
            assert!(failure.is_some(), "refused while STS works");
            assert!(
                now >= tenant.covered_until,
                "refused while credentials were valid"
            );
            self.allowed_calls += 1.0;
            return false;
        };
        let grant = &self.grants[tenant.account];
        let (owner, _) = credentials
            .secret_access_key
            .expose_secret()
            .split_once('@')
            .unwrap();
        let number: usize = credentials.access_key_id["KEY".len()..].parse().unwrap();
        let issued_at = self.fixture.sts.calls.lock().unwrap()[number - 1].0;
        assert_eq!(owner, &*tenant.pod.uid);
        assert_eq!(
            credentials.session_token.expose_secret(),
            grant.role.as_str()
        );
        assert!(credentials.expiration > now);
        assert!(
            grant
                .revoked_at
                .is_none_or(|revoked_at| issued_at >= revoked_at)
        );
        if failure != Some(Failure::Denied) {
            tenant.covered_until = credentials.expiration - STEP;
        }
        true
    }
}
