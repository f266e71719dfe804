/*
 * Preloaded into a daemon, to make real verbs calls fail and to report their arguments.
 *
 * FAULTY_CALLS names functions, and every FAULTY_PERIOD-th call of each of them fails.
 * While the file FAULTY_HOLD exists, a call of one of them waits.
 */
#include "preload.h"

#include <rdma/rdma_cma.h>

static int fails(const char *name, unsigned *calls)
{
	unsigned count = __atomic_add_fetch(calls, 1, __ATOMIC_RELAXED);

	if (!strstr(getenv("FAULTY_CALLS"), name))
		return 0;
	if (file_exists("FAULTY_HOLD"))
		REPORT("held %s\n", name);
	while (file_exists("FAULTY_HOLD"))
		usleep(10000);
	if (count % atoi(getenv("FAULTY_PERIOD")))
		return 0;
	REPORT("failed %s\n", name);
	errno = EIO;
	return 1;
}

#define WRAP(type, name, failure, parameters, arguments, report)      \
	type name parameters                                          \
	{                                                             \
		static unsigned calls;                                \
		typeof(name) *real = REAL(name);                      \
		report;                                               \
		return fails(#name, &calls) ? failure : real arguments; \
	}

typedef struct rdma_cm_id *id;

WRAP(int, rdma_create_id, -1,
     (struct rdma_event_channel *a, id *b, void *c, enum rdma_port_space d), (a, b, c, d), )
WRAP(int, rdma_bind_addr, -1, (id a, struct sockaddr *b), (a, b), )
WRAP(int, rdma_set_option, -1, (id a, int level, int name, void *value, size_t size),
     (a, level, name, value, size),
     if (name == RDMA_OPTION_ID_TOS) REPORT("tos %d\n", *(uint8_t *)value))
WRAP(int, rdma_listen, -1, (id a, int b), (a, b), )
WRAP(int, rdma_resolve_addr, -1,
     (id a, struct sockaddr *b, struct sockaddr *c, int d), (a, b, c, d), )
WRAP(int, rdma_resolve_route, -1, (id a, int b), (a, b), )
WRAP(int, rdma_connect, -1, (id a, struct rdma_conn_param *b), (a, b), )
WRAP(int, rdma_accept, -1, (id a, struct rdma_conn_param *b), (a, b), )
WRAP(int, rdma_establish, -1, (id a), (a), )
WRAP(struct ibv_pd *, ibv_alloc_pd, NULL, (struct ibv_context *a), (a), )
WRAP(struct ibv_comp_channel *, ibv_create_comp_channel, NULL, (struct ibv_context *a), (a), )
WRAP(struct ibv_srq *, ibv_create_srq, NULL,
     (struct ibv_pd *a, struct ibv_srq_init_attr *b), (a, b), )
WRAP(struct ibv_qp *, ibv_create_qp, NULL,
     (struct ibv_pd *a, struct ibv_qp_init_attr *b), (a, b), )
WRAP(int, ibv_destroy_qp, EIO, (struct ibv_qp *a), (a), )
WRAP(struct ibv_mr *, ibv_reg_mr, NULL,
     (struct ibv_pd *a, void *b, size_t c, int access), (a, b, c, access),
     REPORT("memory access %#x\n", access))
WRAP(struct ibv_cq *, ibv_create_cq, NULL,
     (struct ibv_context *a, int b, void *c, struct ibv_comp_channel *d, int vector),
     (a, b, c, d, vector), REPORT("vector %d\n", vector))
WRAP(int, ibv_modify_qp, EIO, (struct ibv_qp *a, struct ibv_qp_attr *to, int mask), (a, to, mask),
     if (mask & IBV_QP_ACCESS_FLAGS) REPORT("qp access %u\n", to->qp_access_flags);
     if (mask & IBV_QP_MIN_RNR_TIMER) REPORT("rnr timer %d\n", to->min_rnr_timer);
     if (mask & IBV_QP_RETRY_CNT) REPORT("retries %d timeout %d\n", to->retry_cnt, to->timeout))
