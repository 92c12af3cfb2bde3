//! Puts the credserver's addresses on the node.
//!
//! The EKS Pod Identity agent holds the same addresses on a link of its own, and exits if it
//! finds a route for them on another. So this adds no route, and touches no other link.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use futures::TryStreamExt;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, CacheInfo};
use rtnetlink::{Handle, LinkDummy, LinkUnspec};

/// The AWS SDKs send a token over plain HTTP to this IPv4 address and few others.
pub const IPV4: Ipv4Addr = Ipv4Addr::new(169, 254, 170, 23);
/// Its IPv6 counterpart.
pub const IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23);

const DUMMY_LINK: &str = "podcred0";
const LOOPBACK: &str = "lo";

/// Where the addresses are.
#[derive(Debug, serde::Serialize)]
pub struct Placement {
    /// The name of the link.
    pub link: &'static str,
    /// The addresses on it.
    pub addresses: Vec<IpAddr>,
}

/// Adds [`IPV4`], and [`IPV6`] where the node has IPv6. Safe to repeat.
pub async fn set_up() -> Result<Placement, AddressError> {
    let (connection, netlink, _) = rtnetlink::new_connection().map_err(step("open netlink"))?;
    tokio::spawn(connection);

    let dummy = netlink.link().add(LinkDummy::new(DUMMY_LINK).build());
    let link = match dummy.execute().await.map_err(os_error) {
        Ok(()) => DUMMY_LINK,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => DUMMY_LINK,
        Err(error) if error.kind() == ErrorKind::Unsupported => LOOPBACK,
        Err(error) => return Err(step(format!("make the link {DUMMY_LINK}"))(error)),
    };
    let index = bring_up(&netlink, link)
        .await
        .map_err(step(format!("bring {link} up")))?;

    let mut addresses = vec![IPV4.into()];
    add(&netlink, index, IPV4.into())
        .await
        .map_err(step(format!("add {IPV4} to {link}")))?;
    match add(&netlink, index, IPV6.into()).await {
        Ok(()) => addresses.push(IPV6.into()),
        // A kernel without IPv6, and one where it is disabled.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Unsupported | ErrorKind::PermissionDenied
            ) => {}
        Err(error) => return Err(step(format!("add {IPV6} to {link}"))(error)),
    }
    Ok(Placement { link, addresses })
}

async fn bring_up(netlink: &Handle, name: &str) -> io::Result<u32> {
    let mut found = netlink.link().get().match_name(name).execute();
    let link = found
        .try_next()
        .await
        .map_err(os_error)?
        .ok_or(ErrorKind::NotFound)?;
    let up = LinkUnspec::new_with_index(link.header.index).up().build();
    netlink.link().set(up).execute().await.map_err(os_error)?;
    Ok(link.header.index)
}

async fn add(netlink: &Handle, link: u32, address: IpAddr) -> io::Result<()> {
    let prefix = if address.is_ipv4() { 32 } else { 128 };
    let mut request = netlink.address().add(link, address, prefix).replace();
    if address.is_ipv6() {
        // Valid for ever but never preferred, so that the node's own traffic does not come from it.
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = u32::MAX;
        request.message_mut().attributes.extend([
            AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
            AddressAttribute::CacheInfo(lifetimes),
        ]);
    }
    request.execute().await.map_err(os_error)
}

fn os_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

fn step(step: impl Into<String>) -> impl FnOnce(io::Error) -> AddressError {
    move |cause| AddressError {
        step: step.into(),
        cause,
    }
}

/// The step that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}{}", remedy(cause))]
pub struct AddressError {
    step: String,
    cause: io::Error,
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::PermissionDenied => "; run this as uid 0 with the NET_ADMIN capability",
        _ => "",
    }
}
