/*
 * Does what a daemon must not, to show what a stand-in makes of it: destroys a QP that has a
 * completion waiting, and then polls. It prints what the poll returned.
 *
 *   careless DEVICE
 */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/verbs.h>

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	assert(*device);
	return ibv_open_device(*device);
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_device(argv[1]);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, channel, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(context), &init);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	struct ibv_recv_wr receive = { 0 }, *refused;
	struct ibv_wc wc;
	void *unused;

	assert(!ibv_modify_qp(qp, &attr, mask));
	assert(!ibv_post_recv(qp, &receive, &refused));
	assert(!ibv_req_notify_cq(cq, 0));
	attr.qp_state = IBV_QPS_ERR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	assert(!ibv_get_cq_event(channel, &cq, &unused));

	assert(!ibv_destroy_qp(qp));
	printf("%d\n", ibv_poll_cq(cq, 1, &wc));
	return 0;
}
