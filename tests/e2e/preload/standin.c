/*
 * Preloaded into a program, to give a software device the habits of another provider.
 *
 * STANDIN_HABITS lists them, with spaces between:
 *
 *   no-srq          The device has no shared receive queues.
 *   srq-crash       Once a QP on an SRQ is in the error state, a poll crashes.
 *   freed-qp        Polling a completion whose QP is being destroyed, or is gone, crashes.
 *   purge           A destroy takes the QP's completions out of their queue.
 *   failed-poll     If a purge finds any, the next poll fails, as if it had come in the middle.
 *   no-flush        Flushed completions are swallowed.
 *   quiet-flush     The flush that follows a move to the error state wakes nobody.
 *   no-last-wqe     LAST_WQE_REACHED is never sent.
 *   no-port-events  Nor is a change of the port's state.
 *   lost-rtu        The last packet of each handshake is not sent.
 *   locked-qp       A QP's work queues count against the locked-memory limit.
 *   infiniband      The port's link layer is InfiniBand.
 *
 * STANDIN_VENDOR and STANDIN_PART replace the device's ids, and STANDIN_MAX_WR and STANDIN_MAX_CQE
 * its limits. While the file STANDIN_PORT_DOWN exists, the port is down.
 *
 * Once the file STANDIN_UNPLUG exists, the device named STANDIN_DEVICE is unplugged: its calls fail
 * with EIO, nothing completes, and its descriptors poll as an error.
 *
 * While the file STANDIN_NO_SM exists, no route lookup is answered. A lookup of the IPv4 address
 * STANDIN_SLOW_ROUTE blocks for ever. librdmacm finds ibacm at the socket STANDIN_IBACM.
 *
 * STANDIN_ECE gives the ECE options that the device has, as a bit mask. Each QP then reports the
 * options with which it becomes ready to receive.
 *
 * A habit reports its name whenever it has an effect. With or without habits, it reports each new
 * completion queue, each destroy of a QP, and each completion that is polled after its QP's destroy
 * has begun.
 */
#include "preload.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/un.h>

#include <rdma/rdma_cma.h>

/* Long enough for a worker to take the event of a flush, find nothing, and go back to sleep. */
#define QUIET_MICROSECONDS 50000
#define ECE_VENDOR 0x15b3
#define MAX_DESCRIPTORS 64

struct qp {
	struct qp *next;
	struct ibv_cq *cq;
	uint32_t number;
	bool on_srq;
	bool in_error;
	bool flush_is_hidden;
	bool has_flushed;
	bool destroy_has_begun;
	uint32_t ece;
	/* Stands for its work queues. */
	struct ibv_mr *locked;
};

/* A completion that was taken from the device, and that the program has not polled yet. */
struct completion {
	struct completion *next;
	struct ibv_cq *cq;
	struct ibv_wc wc;
	/* Null once it is destroyed. Its number may be another QP's by then. */
	struct qp *qp;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t qp_forgotten = PTHREAD_COND_INITIALIZER;
static struct qp *qps;
/* Oldest first. */
static struct completion *completions;
static struct ibv_cq *cq_that_fails;
static int (*device_poll)(struct ibv_cq *, int, struct ibv_wc *);

/* The descriptors of STANDIN_DEVICE, and whether it has been unplugged. */
static int descriptors[MAX_DESCRIPTORS], descriptor_count;
static _Atomic bool is_unplugged, has_told_of_unplug;

static bool has(const char *habit)
{
	static const char *habits;

	if (!habits)
		habits = getenv("STANDIN_HABITS") ?: "";
	return strstr(habits, habit);
}

/* If the device has this habit, reports that it has had an effect. */
static bool shows(const char *habit)
{
	if (!has(habit))
		return false;
	REPORT("%s\n", habit);
	return true;
}

static long number_or(const char *variable, long usual)
{
	const char *text = getenv(variable);

	return text ? strtol(text, NULL, 0) : usual;
}

static bool exceeds(const char *limit, long size)
{
	if (size <= number_or(limit, size))
		return false;
	REPORT("beyond %s\n", limit);
	errno = EINVAL;
	return true;
}

static bool is_to_be_unplugged(struct ibv_context *context)
{
	return !strcmp(context->device->name, getenv("STANDIN_DEVICE") ?: "");
}

static bool is_gone(struct ibv_context *context)
{
	return is_unplugged && is_to_be_unplugged(context);
}

/* The writing end of a pipe that has no reader polls as an error. */
static void *await_unplug(void *unused)
{
	int ends[2];

	while (!file_exists("STANDIN_UNPLUG"))
		usleep(20000);
	if (pipe(ends))
		abort();
	close(ends[0]);
	is_unplugged = true;
	for (int i = 0; i < descriptor_count; i++) {
		/* The kernel's objects still need the real file. */
		if (dup(descriptors[i]) < 0 || dup2(ends[1], descriptors[i]) < 0)
			abort();
	}
	close(ends[1]);
	return NULL;
}

/* The kernel has destroyed the object of an unplugged device itself, and the call fails. */
static int after_destroy(struct ibv_context *context, int error)
{
	if (error || !is_gone(context))
		return error;
	REPORT("destroy failed with EIO\n");
	return EIO;
}

/* The functions from here to poll_cq need the lock. */

/* Each device numbers its own QPs. */
static struct qp *find_qp(struct ibv_context *context, uint32_t number)
{
	struct qp *qp = qps;

	while (qp && (qp->cq->context != context || qp->number != number))
		qp = qp->next;
	return qp;
}

static void forget_qp(struct qp *qp)
{
	struct qp **place = &qps;

	while (*place != qp)
		place = &(*place)->next;
	*place = qp->next;
	free(qp);
	pthread_cond_broadcast(&qp_forgotten);
}

static void remove_completion(struct completion **place)
{
	struct completion *completion = *place;

	*place = completion->next;
	free(completion);
}

/* Takes all that the device has. No wake-up is lost, as its event for each has been sent. */
static void fetch_completions(struct ibv_cq *cq)
{
	struct completion **end = &completions;
	struct ibv_wc wc;

	while (*end)
		end = &(*end)->next;
	while (device_poll(cq, 1, &wc) == 1) {
		struct qp *qp = find_qp(cq->context, wc.qp_num);
		bool is_flushed = wc.status == IBV_WC_WR_FLUSH_ERR;

		if (qp) {
			qp->in_error |= wc.status != IBV_WC_SUCCESS;
			qp->has_flushed |= is_flushed;
		}
		if (is_flushed && shows("no-flush"))
			continue;
		*end = malloc(sizeof(**end));
		**end = (struct completion){ .cq = cq, .wc = wc, .qp = qp };
		end = &(*end)->next;
	}
}

/* Purges the completions of a destroyed QP, or leaves them without it. */
static void orphan_completions(struct qp *qp)
{
	struct completion **place = &completions;

	while (*place) {
		if ((*place)->qp != qp) {
			place = &(*place)->next;
		} else if (shows("purge")) {
			remove_completion(place);
			if (has("failed-poll"))
				cq_that_fails = qp->cq;
		} else {
			(*place)->qp = NULL;
		}
	}
}

static bool is_ready(const struct completion *completion)
{
	const struct qp *qp = completion->qp;

	return !(qp && qp->flush_is_hidden && completion->wc.status == IBV_WC_WR_FLUSH_ERR);
}

static int hand_over_completions(struct ibv_cq *cq, int room, struct ibv_wc *out)
{
	struct completion **place = &completions;
	int count = 0;

	while (*place && count < room) {
		struct completion *completion = *place;

		if (completion->cq != cq || !is_ready(completion)) {
			place = &completion->next;
			continue;
		}
		if (!completion->qp || completion->qp->destroy_has_begun) {
			REPORT("polled late\n");
			if (shows("freed-qp"))
				abort();
		}
		out[count++] = completion->wc;
		remove_completion(place);
	}
	return count;
}

static bool has_failed_qp_on_srq(struct ibv_cq *cq)
{
	for (struct qp *qp = qps; qp; qp = qp->next)
		if (qp->cq == cq && qp->on_srq && qp->in_error)
			return true;
	return false;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out)
{
	int count = -1;

	if (is_gone(cq->context))
		return 0;
	pthread_mutex_lock(&lock);
	fetch_completions(cq);
	if (has_failed_qp_on_srq(cq) && shows("srq-crash"))
		abort();
	if (cq == cq_that_fails && shows("failed-poll"))
		cq_that_fails = NULL;
	else
		count = hand_over_completions(cq, room, out);
	pthread_mutex_unlock(&lock);
	return count;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	int error = REAL(ibv_query_device)(context, attr);

	if (is_gone(context)) {
		REPORT("opened an unplugged device\n");
		return EIO;
	}
	attr->vendor_id = number_or("STANDIN_VENDOR", attr->vendor_id);
	attr->vendor_part_id = number_or("STANDIN_PART", attr->vendor_part_id);
	attr->max_qp_wr = number_or("STANDIN_MAX_WR", attr->max_qp_wr);
	attr->max_srq_wr = number_or("STANDIN_MAX_WR", attr->max_srq_wr);
	attr->max_cqe = number_or("STANDIN_MAX_CQE", attr->max_cqe);
	if (shows("no-srq"))
		attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
	return error;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	int error = REAL(ibv_query_port)(context, port, attr);

	if (is_gone(context))
		return EIO;
	if (file_exists("STANDIN_PORT_DOWN"))
		((struct ibv_port_attr *)attr)->state = IBV_PORT_DOWN;
	if (has("infiniband"))
		((struct ibv_port_attr *)attr)->link_layer = IBV_LINK_LAYER_INFINIBAND;
	return error;
}

static bool is_withheld(enum ibv_event_type type)
{
	switch (type) {
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return shows("no-last-wqe");
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_PORT_ERR:
		return shows("no-port-events");
	default:
		return false;
	}
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (is_gone(context)) {
		errno = EIO;
		if (has_told_of_unplug)
			return -1;
		has_told_of_unplug = true;
		event->event_type = IBV_EVENT_DEVICE_FATAL;
		return 0;
	}
	for (;;) {
		int error = REAL(ibv_get_async_event)(context, event);

		if (error || !is_withheld(event->event_type))
			return error;
		REAL(ibv_ack_async_event)(event);
	}
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	if (!is_gone(channel->context))
		return REAL(ibv_get_cq_event)(channel, cq, cq_context);
	REPORT("read a closed channel\n");
	errno = EIO;
	return -1;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = REAL(ibv_create_comp_channel)(context);
	pthread_t thread;

	if (!channel || !is_to_be_unplugged(context) || descriptor_count == MAX_DESCRIPTORS)
		return channel;
	if (!descriptor_count) {
		descriptors[descriptor_count++] = context->async_fd;
		pthread_create(&thread, NULL, await_unplug, NULL);
	}
	descriptors[descriptor_count++] = channel->fd;
	return channel;
}

/* libibverbs still counts a completion queue whose destroy has failed. */
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return is_gone(channel->context) ? EBUSY : REAL(ibv_destroy_comp_channel)(channel);
}

#define DESTROY(name, type)                                        \
	int name(type *object)                                     \
	{                                                          \
		struct ibv_context *context = object->context;     \
		return after_destroy(context, REAL(name)(object)); \
	}

DESTROY(ibv_destroy_srq, struct ibv_srq)
DESTROY(ibv_dereg_mr, struct ibv_mr)
DESTROY(ibv_dealloc_pd, struct ibv_pd)

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	if (exceeds("STANDIN_MAX_CQE", entries))
		return NULL;
	REPORT("made a completion queue\n");
	/* ibv_poll_cq is an inline function, which calls through this table. */
	pthread_mutex_lock(&lock);
	if (context->ops.poll_cq != poll_cq) {
		device_poll = context->ops.poll_cq;
		context->ops.poll_cq = poll_cq;
	}
	pthread_mutex_unlock(&lock);
	return REAL(ibv_create_cq)(context, entries, cq_context, channel, vector);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct completion **place = &completions;
	struct ibv_context *context = cq->context;

	/* The next queue may get its address. */
	pthread_mutex_lock(&lock);
	while (*place) {
		if ((*place)->cq == cq)
			remove_completion(place);
		else
			place = &(*place)->next;
	}
	pthread_mutex_unlock(&lock);
	return after_destroy(context, REAL(ibv_destroy_cq)(cq));
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	if (shows("no-srq")) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	if (exceeds("STANDIN_MAX_WR", init->attr.max_wr))
		return NULL;
	return REAL(ibv_create_srq)(pd, init);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	static char work_queues[1 << 20] __attribute__((aligned(4096)));
	struct ibv_mr *locked = NULL;
	struct ibv_qp *real;
	struct qp *qp;

	if (exceeds("STANDIN_MAX_WR", init->cap.max_send_wr) ||
	    exceeds("STANDIN_MAX_WR", init->cap.max_recv_wr))
		return NULL;
	/* Only a QP with one completion queue is imitated. */
	if (init->send_cq != init->recv_cq)
		abort();
	/* The kernel counts each registration, as it counts mlx5's queues of 256 bytes a send. */
	if (has("locked-qp")) {
		locked = REAL(ibv_reg_mr)(pd, work_queues, init->cap.max_send_wr * 256 + 64, 0);
		if (!locked)
			return NULL;
	}
	real = REAL(ibv_create_qp)(pd, init);
	if (!real)
		return NULL;

	qp = malloc(sizeof(*qp));
	*qp = (struct qp){ .cq = init->send_cq, .number = real->qp_num, .on_srq = init->srq };
	qp->ece = number_or("STANDIN_ECE", 0);
	qp->locked = locked;
	pthread_mutex_lock(&lock);
	/* siw gives a number out again at once, even before the last owner's destroy has returned. */
	while (find_qp(pd->context, qp->number))
		pthread_cond_wait(&qp_forgotten, &lock);
	qp->next = qps;
	qps = qp;
	pthread_mutex_unlock(&lock);
	return real;
}

int ibv_query_ece(struct ibv_qp *real, struct ibv_ece *ece)
{
	if (!getenv("STANDIN_ECE"))
		return REAL(ibv_query_ece)(real, ece);
	pthread_mutex_lock(&lock);
	*ece = (struct ibv_ece){ .vendor_id = ECE_VENDOR, .options = find_qp(real->context, real->qp_num)->ece };
	pthread_mutex_unlock(&lock);
	return 0;
}

int ibv_set_ece(struct ibv_qp *real, struct ibv_ece *ece)
{
	if (!getenv("STANDIN_ECE"))
		return REAL(ibv_set_ece)(real, ece);
	if (ece->vendor_id != ECE_VENDOR)
		return EINVAL;
	pthread_mutex_lock(&lock);
	find_qp(real->context, real->qp_num)->ece = ece->options & number_or("STANDIN_ECE", 0);
	pthread_mutex_unlock(&lock);
	return 0;
}

int ibv_modify_qp(struct ibv_qp *real, struct ibv_qp_attr *attr, int mask)
{
	bool is_quiet = has("quiet-flush");
	struct ibv_ece ece;
	struct qp *qp;
	int error;

	if (is_gone(real->context))
		return EIO;
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RTR && !ibv_query_ece(real, &ece))
		REPORT("ece %u\n", ece.options);
	if (!(mask & IBV_QP_STATE) || attr->qp_state != IBV_QPS_ERR)
		return REAL(ibv_modify_qp)(real, attr, mask);

	pthread_mutex_lock(&lock);
	qp = find_qp(real->context, real->qp_num);
	qp->in_error = true;
	qp->flush_is_hidden = is_quiet;
	pthread_mutex_unlock(&lock);

	error = REAL(ibv_modify_qp)(real, attr, mask);
	if (shows("quiet-flush"))
		usleep(QUIET_MICROSECONDS);

	pthread_mutex_lock(&lock);
	qp->flush_is_hidden = false;
	pthread_mutex_unlock(&lock);
	return error;
}

int ibv_destroy_qp(struct ibv_qp *real)
{
	struct ibv_context *context = real->context;
	struct qp *qp;
	int error;

	pthread_mutex_lock(&lock);
	qp = find_qp(real->context, real->qp_num);
	qp->destroy_has_begun = true;
	pthread_mutex_unlock(&lock);

	error = REAL(ibv_destroy_qp)(real);
	if (error)
		return error;

	pthread_mutex_lock(&lock);
	fetch_completions(qp->cq);
	orphan_completions(qp);
	REPORT(qp->has_flushed ? "destroyed after a flush\n" : "destroyed\n");
	if (qp->locked)
		REAL(ibv_dereg_mr)(qp->locked);
	forget_qp(qp);
	pthread_mutex_unlock(&lock);
	return after_destroy(context, 0);
}

int rdma_establish(struct rdma_cm_id *id)
{
	return shows("lost-rtu") ? 0 : REAL(rdma_establish)(id);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout)
{
	const char *slow = getenv("STANDIN_SLOW_ROUTE");

	if (slow && id->route.addr.dst_sin.sin_addr.s_addr == inet_addr(slow)) {
		REPORT("slow route\n");
		for (;;)
			pause();
	}
	if (file_exists("STANDIN_NO_SM")) {
		REPORT("unanswered lookup\n");
		return 0;
	}
	return REAL(rdma_resolve_route)(id, timeout);
}

int connect(int socket, const struct sockaddr *to, socklen_t size)
{
	const char *ibacm = getenv("STANDIN_IBACM");
	struct sockaddr_un other = { .sun_family = AF_UNIX };

	if (!ibacm || to->sa_family != AF_UNIX ||
	    strcmp(((const struct sockaddr_un *)to)->sun_path, "/run/ibacm.sock"))
		return REAL(connect)(socket, to, size);
	strncpy(other.sun_path, ibacm, sizeof(other.sun_path) - 1);
	return REAL(connect)(socket, (struct sockaddr *)&other, sizeof(other));
}
